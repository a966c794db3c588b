"""Where a command's events go: a terminal, a pipe, one file, or a file a recording."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from earmark.cli import printing
from earmark.errors import EarmarkError
from earmark.events import Events
from earmark.files import writing
from earmark.formats.writing import EventFolder, choose_format
from earmark.names import has_audio_suffix
from earmark.times import format_seconds


def is_folder(output: str) -> bool:
    path = Path(output)
    return output.endswith(("/", os.sep)) or path.is_dir() or not (path.suffix or path.exists())


def refuse_same_folder(output: str | None, scores: Path | None) -> None:
    if output and scores and is_folder(output) and Path(output).resolve() == scores.resolve():
        raise EarmarkError("Events and scores would get the same file names. Give two folders.")


def check_picture(path: Path | None) -> None:
    if path and (path.suffix.lower() != ".png" or path.is_dir()):
        raise EarmarkError(f"A plot's name must end in .png, which {path} does not.")


def refuse_input(path: Path | None, inputs: Iterable[Path]) -> None:
    if path and (has_audio_suffix(path.name) or path.resolve() in {p.resolve() for p in inputs}):
        raise EarmarkError(
            f"Writing to {path} would replace an input or a recording. Choose another name."
        )


@contextmanager
def event_output(
    output: str | None, format: str | None, recordings: Collection[str], inputs: Iterable[Path]
) -> Iterator[Callable[[Events], None]]:
    """Checks the destination at once, and gives a function to send events to."""
    output = None if output == "-" else output
    if output and is_folder(output):
        yield EventFolder(Path(output), recordings, choose_format(format)).write
        return
    if not (output or format) and sys.stdout.isatty():
        yield _show
        return
    path = Path(output) if output else None
    refuse_input(path, inputs)
    form = choose_format(format, path)
    form.check(recordings)
    held: list[Events] = []
    started = False

    def send(events: Events) -> None:
        """A table grows as results come. The other formats need them all."""
        nonlocal started
        if form.continuer:
            (form.continuer if started else form.write)(events, file)
            file.flush()
            started = True
        else:
            held.append(events)

    with writing(path) if path else nullcontext(sys.stdout) as file:
        yield send
        if not started:
            form.write(Events.concatenate(held), file)


def _show(events: Events) -> None:
    for recording, own in events.by_recording():
        printing.say(recording if len(own) else f"{recording}: no events")
        rows = [
            (
                f"  {e.label}",
                *(format_seconds(round(t, 3)) for t in e[1:3]),
                printing.figure(e.confidence, 2),
            )
            for e in own
        ]
        printing.table(["  label", "onset", "offset", "confidence"], rows)
