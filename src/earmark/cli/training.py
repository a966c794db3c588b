"""The commands that make models and their data: train, models, synth, data and submit."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from earmark.cli import terminal
from earmark.cli.terminal import figure
from earmark.errors import EarmarkError, need_train_extra
from earmark.settings import SynthSettings, TrainSettings, parse_change

models = Typer(no_args_is_help=True, description="List, inspect, import and export models.")
Name = Annotated[str, Argument(description="A model's name or folder.")]


# `earmark train`.


@terminal.with_flags
def train(
    data: Annotated[
        Path,
        Argument(description="Recordings with labels, or a subfolder of clips for each class."),
    ],
    output: Annotated[Path, Option("--output", "-o", description="A new folder for the model.")],
    settings: TrainSettings,
    json: terminal.Json = False,
) -> None:
    """Train a model on your own sounds. A run that was stopped goes on when you repeat the call."""
    from earmark.detection.model import MANIFEST, Manifest
    from earmark.recipes import train_all

    changes = dict(map(parse_change, settings.settings or ()))
    outcome = train_all(data, output, **settings.given() | {"settings": changes})
    made = {str(folder): Manifest.load(folder / MANIFEST).provenance for folder in outcome.models}
    if json:
        return terminal.as_json({"models": made, "results": outcome.results})
    for folder, provenance in made.items():
        _show_model(folder, provenance)
    if outcome.results:
        _show_results(outcome.results)


def _with_interval(metric: dict[str, Any]) -> str:
    text = figure(metric["value"], 3)
    if metric.get("deviation") is not None:
        text += f" ± {figure(metric['deviation'], 3)}"
    if metric["low"] is not None:
        text += f" ({figure(metric['low'], 3)} to {figure(metric['high'], 3)})"
    return text


def _energy(used: dict[str, Any]) -> str:
    text = f"{figure(used['kwh'], 6)} kWh"
    return f"{text} (estimated)" if used["cpu_estimated"] else text


def _show_model(folder: str, provenance: dict[str, Any]) -> None:
    if "examples" in provenance:
        count = sum(provenance["examples"].values())
        return terminal.say(f"Saved {folder}, which `find` learnt from {count} example(s).")
    validation = provenance["validation"]
    terminal.say(f"Saved {folder}, after {provenance['steps']} steps.")
    if figures := validation["figures"]:
        has_intervals = any(metric["low"] is not None for metric in figures.values())
        ending = ", with 95% intervals:" if has_intervals else ":"
        terminal.say(f"On {validation['seconds'] / 60:.1f} held-out minutes{ending}")
        rows = [(f"  {name}", _with_interval(metric)) for name, metric in figures.items()]
        terminal.table(["  metric", "value"], rows, left=2)
    terminal.say(_costs(provenance["costs"]))
    if baseline := provenance.get("baseline_costs"):
        terminal.say(f"The baseline: {_costs(baseline)}")


def _costs(costs: dict[str, Any]) -> str:
    macs = costs["macs"] if "macs" in costs else costs["macs_thop"]  # As release 0.3 stored them.
    energy = ", ".join(f"{stage} {_energy(used)}" for stage, used in costs["energy"].items())
    work = f", {macs / 1e9:.3g} GMACs in 10 s" if macs else ""
    return f"{costs['parameters']:,} parameters{work}. Energy: {energy}."


def _show_results(results: dict[str, Any]) -> None:
    terminal.notes(dict.fromkeys(note for result in results.values() for note in result["notes"]))
    rows = {name: result["metrics"] for name, result in results.items()}
    for name, result in results.items():
        for column, groups in result.get("by", {}).items():
            for value, group in groups.items():
                rows[f"{name}, {column} = {value}"] = group["metrics"]
    first = next(iter(rows.values()))
    terminal.say()
    if len(rows) == 1:
        cells = [(name, _with_interval(metric)) for name, metric in first.items()]
        terminal.table(["test", "value"], cells, left=2)
    else:
        lines = [
            (title, *(_with_interval(metrics[name]) for name in first))
            for title, metrics in rows.items()
        ]
        terminal.table(["", *first], lines)
    terminal.say(f"Energy for the test: {_energy(next(iter(results.values()))['energy'])}.")


# `earmark models list`, `info`, `import` and `export`.


@models.command("list")
def list_models(json: terminal.Json = False) -> None:
    """List the models that have a name."""
    from earmark.detection.catalogue import PUBLISHED
    from earmark.detection.published import describe

    described = [describe(name) for name in ("builtin", *PUBLISHED)]
    if json:
        return terminal.as_json(described)
    rows = [
        (
            model["name"],
            "yes" if model["folder"] else "no",
            str(model["classes"]),
            figure(model["megabytes"], 0),
            figure(model["parameters"] / 1e6, 1),
            figure(model["macs"] / 1e9, 2),
        )
        for model in described
    ]
    terminal.table(
        ["name", "on disk", "classes", "MB", "M parameters", "GMACs in 10 s"], rows, left=2
    )
    titles = {"published": "published score", "source": "source", "licence": "licence"}
    for key, title in titles.items():
        terminal.say()
        terminal.table(["name", title], [(m["name"], m[key]) for m in described if m[key]], left=2)


@models.command()
def info(model: Name, json: terminal.Json = False) -> None:
    """Show a model's classes, size, licence, source, cost and published score."""
    from earmark.detection.model import GRAPH
    from earmark.detection.published import describe
    from earmark.detection.runtimes import OnnxRuntime

    facts = describe(model)
    if facts["folder"]:
        OnnxRuntime(Path(facts["folder"], GRAPH))  # A damaged model must not pass as sound.
    if json:
        return terminal.as_json(facts)
    for key, value in (facts | {"labels": "; ".join(facts["labels"])}).items():
        if value is not None:
            terminal.say(f"{key}: {value:,}" if isinstance(value, int) else f"{key}: {value}")


@models.command("import")
def import_checkpoint(
    name: Annotated[str, Argument(description="Which published model the file is, or onnx.")],
    checkpoint: Annotated[Path, Argument(description="The authors' file, or your ONNX file.")],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", description="A new folder. By default, the cache behind --model NAME."
        ),
    ] = None,
    backbone: Annotated[
        Path | None, Option(description="Microsoft's BEATs file, for dcase2024.")
    ] = None,
    teacher: Annotated[
        bool, Option("--teacher", description="Take dcase2024's teacher, not its student.")
    ] = False,
    labels: Annotated[
        str | None,
        Option(description="For onnx: its labels with commas between, or a file with one a line."),
    ] = None,
    rate: Annotated[int | None, Option(description="For onnx: its sample rate.")] = None,
    window: Annotated[
        float | None, Option(description="For onnx: the seconds that it hears at once.")
    ] = None,
) -> None:
    """Turn the authors' checkpoint, or an ONNX file of your own, into a model folder."""
    from earmark.detection.catalogue import PUBLISHED
    from earmark.detection.conversion import import_model
    from earmark.detection.published import cache_folder, published_name

    if name.lower() == "onnx":
        if not output or backbone or teacher:
            raise EarmarkError("onnx needs a folder with -o, and takes no --backbone or --teacher.")
        need_train_extra("Importing an ONNX file")
        from earmark.networks.own import import_onnx

        import_onnx(checkpoint, output, labels, rate, window)
        return terminal.note(f"Saved {output}.")
    if not (known := published_name(name)):
        raise EarmarkError(
            f"There is no published model {name!r}. Choose from {', '.join(PUBLISHED)} or onnx."
        )
    if labels or rate or window:
        raise EarmarkError("--labels, --rate and --window are only for onnx.")
    folder = output or cache_folder() / known
    import_model(known, checkpoint, folder, backbone, teacher, needs_classes=not output)
    terminal.note(f"Saved {folder}.")


@models.command()
def export(
    model: Name,
    output: Annotated[Path, Option("--output", "-o", description="An .onnx file.")],
    overwrite: terminal.Overwrite = False,
) -> None:
    """Write a model as one ONNX file, from samples to logits and embeddings."""
    from earmark.detection.published import model_folder

    if output.suffix.lower() != ".onnx" or (output.parent / "model.json").exists():
        raise EarmarkError(
            f"Give a name that ends in .onnx, outside any model folder, not {output}."
        )
    need_train_extra("Exporting")
    from earmark.detection.published import write_standalone
    from earmark.files import claim

    with claim(output, "other", overwrite=overwrite).replacing(output) as draft:
        write_standalone(model_folder(model), draft)


# `earmark synth`.


@terminal.with_flags
def synth(
    bank: Annotated[
        Path, Argument(description="A folder with a subfolder of clips for each label.")
    ],
    output: Annotated[Path, Option("--output", "-o", description="A new folder for the scenes.")],
    settings: SynthSettings,
    changes: terminal.Changes = None,
) -> None:
    """Mix labelled scenes from clips."""
    from earmark.synthesis import synthesise

    events = synthesise(
        bank,
        output,
        settings=dict(map(parse_change, changes or ())),
        progress=lambda total: terminal.progress(total, "Mixing"),
        **settings.given(),
    )
    terminal.note(f"Wrote {len(events.durations)} scenes with {len(events)} events to {output}.")


# `earmark data` and `earmark submit`.


def data(
    name: Annotated[
        str,
        Argument(
            description="dcase2017-task2, dcase2017-task3, dcase2017-task4, desed, maestro, "
            "dcase2024-evaluation or realdesed."
        ),
    ],
    folder: Annotated[Path, Argument(metavar="DIR")],
    check: Annotated[
        bool, Option("--check", description="Download nothing. Check your copy.")
    ] = False,
) -> None:
    """Download a public data set, and list what the folder still lacks."""
    from earmark.recipes import datasets

    dataset = datasets.find_dataset(name)
    terminal.note(f"{dataset.title}. Licence: {dataset.licence}")
    if not check:
        datasets.get(dataset, folder)
    for table, place, count, missing in datasets.check(dataset, folder):
        advice = f" The rest belong in {folder / place}." if missing else ""
        terminal.note(f"{table}: {count - len(missing)} of {count} recordings are here.{advice}")
        for recording in missing:
            terminal.say(recording)


def submit(
    folders: Annotated[
        list[Path],
        Argument(description="Three models, or the folder from `earmark train --runs 3`."),
    ],
    audio: Annotated[Path | None, Option(description="The evaluation set.")] = None,
    about: Annotated[
        Path | None, Option(description="A YAML file: the label, name and authors.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", description="The task's folder.")
    ] = None,
    report: Annotated[Path | None, Option(description="The technical report, a PDF.")] = None,
    baseline: Annotated[
        Path | None, Option(description="The baseline trained on this machine, for its energy.")
    ] = None,
    check: Annotated[
        bool, Option("--check", description="Only check the task's folder given.")
    ] = False,
) -> None:
    """Add a system to a DCASE 2024 Task 4 package, and check it. Exits with 1 on problems."""
    need_train_extra("A submission")
    from earmark.recipes.submission import add_system, problems

    if not check:
        if not (audio and about and output):
            raise EarmarkError("Give --audio, --about and -o, or else --check.")
        terminal.note(f"Wrote {add_system(folders, audio, about, output, report, baseline)}.")
    found = list(problems(folders[0] if check or not output else output, audio))
    for problem in found:
        terminal.say(f"Problem: {problem}")
    if found:
        raise Exit(1)
    terminal.say("The package meets every rule that is checked.")
