"""`earmark labels convert` and `earmark labels check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from earmark.cli import options, printing

app = Typer(no_args_is_help=True, help="Convert and check label files.")
Files = Annotated[list[Path], Argument(help="Label files, or folders of them.")]


@app.command()
def convert(
    files: Files,
    output: options.Output = None,
    format: options.Format = None,
    threshold: Annotated[
        float | None,
        Option(help="Make soft labels hard: keep confidences over this, and join what touches."),
    ] = None,
    label_column: options.LabelColumn = None,
    label_names: options.LabelNames = None,
) -> None:
    """Write labels in another format."""
    from earmark.cli.output import event_output
    from earmark.formats.reading import read_events
    from earmark.spans import hardened

    events = read_events(files, label_column=label_column, label_names=label_names)
    events = events if threshold is None else hardened(events, threshold)
    with event_output(output, format, events.durations, files) as send:
        send(events)


@app.command()
def check(
    files: Files,
    durations: options.Durations = None,
    label_column: options.LabelColumn = None,
    label_names: options.LabelNames = None,
    json: options.Json = False,
) -> None:
    """Summarise labels, and list their problems by file and row. Exits with 1 on errors."""
    from earmark.errors import EarmarkError, some
    from earmark.formats.reading import read_events
    from earmark.formats.side_tables import read_durations
    from earmark.label_check import findings, summary

    if not any(path.exists() for path in files):
        raise EarmarkError(f"There is no file or folder {some(files)}.")
    errors: list[str] = []
    warnings: list[str] = []
    events = read_events(files, label_column=label_column, label_names=label_names, problems=errors)
    for is_error, message in findings(events, read_durations(durations) if durations else {}):
        (errors if is_error else warnings).append(message)
    facts = summary(events)
    if json:
        printing.as_json(facts | {"errors": errors, "warnings": warnings})
    else:
        labels = facts.pop("labels")
        printing.say(", ".join(f"{key.replace('_', ' ')}: {count}" for key, count in facts.items()))
        rows = [
            (label, *map(printing.figure, own.values(), (0, 0, 1, 3)))
            for label, own in labels.items()
        ]
        printing.table(["label", "events", "recordings", "seconds", "median length"], rows)
        for kind, messages in (("Warning", warnings), ("Error", errors)):
            for message in messages:
                printing.say(f"{kind}: {message}")
    if errors:
        raise Exit(1)
