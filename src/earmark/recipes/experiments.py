"""A recipe as an experiment: loading its file, training each model it needs, and testing them."""

import json
import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from torch.nn import Module

from earmark.audio import read_audio, read_rate
from earmark.decoding.decoder import Decoder
from earmark.decoding.tuning import tune
from earmark.detection.model import MANIFEST, Model
from earmark.detection.published import load_model
from earmark.errors import EarmarkError, some
from earmark.events import Events
from earmark.files import PathLike, writing
from earmark.formats.reading import read_metadata
from earmark.jobs import in_threads
from earmark.metrics.evaluation import evaluate
from earmark.metrics.protocols import find_protocol
from earmark.names import without_audio_suffix
from earmark.networks.importing import NETWORKS
from earmark.networks.network import fastest_device
from earmark.scores import Scores
from earmark.settings import Settings, overlaid, read_settings, with_changes
from earmark.training.discover import existing, read_data_set
from earmark.training.recipe import DataSet, Recipe
from earmark.training.run import as_stored, metered, run, stored_record

SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
PLAN_FILE = "experiment.json"  # It marks a folder that holds several models.
MAESTRO_WINDOW, MAESTRO_HOP = 10, 5  # Seconds.

log = logging.getLogger("earmark")


# A recipe's settings: its file, the one that it extends, its variants, and the user's changes.


def load_recipe(
    recipe: PathLike | None,
    variants: Iterable[str] = (),
    changes: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Read a recipe by its name or its path, and lay its `variants` and the `changes` over it."""
    settings = _read_recipe(recipe, Path(), []) if recipe else {}
    offered = settings.pop("variants", {})
    for variant in variants:
        if variant not in offered:
            choice = f"Choose from {some(offered, 20)}." if offered else "The recipe has none."
            raise EarmarkError(f"There is no variant {variant!r}. {choice}")
        settings = overlaid(settings, offered[variant])
    settings = with_changes(settings, changes or {})
    network = settings.get("network")
    if isinstance(network, dict) and (like := network.pop("like", None)):
        if like not in NETWORKS:
            raise EarmarkError(f"network.like is {like!r}. Choose from {some(NETWORKS, 20)}.")
        settings["network"] = overlaid(asdict(NETWORKS[like]), network)
    return settings


def _read_recipe(recipe: PathLike, beside: Path, extended_by: list[Path]) -> dict[str, Any]:
    path = SHIPPED.get(str(recipe), beside / recipe)
    if not path.is_file():
        raise EarmarkError(
            f"There is no recipe {str(recipe)!r}. Give {some(SHIPPED, 20)} or a TOML file."
        )
    settings = read_settings(path)
    if path.resolve() in extended_by or not isinstance(settings, dict):
        raise EarmarkError(f"{path} extends itself, or is not a table of settings.")
    if base := settings.pop("extends", None):
        under = _read_recipe(str(base), path.parent, [*extended_by, path.resolve()])
        return overlaid(under, settings)
    return settings


# A recipe's test: its models on its test set, by its protocol.

type Labelled = tuple[dict[str, Path], Events]  # The audio files by name, and their labels.


class Row(Settings):
    """A row of the table of results: one way to run the models. The rest is as a model has it."""

    hop: float | None = None
    stitch: Literal["mean", "max"] | None = None
    floor: float | None = None
    decoder: Decoder | None = None
    grid: str | None = None  # Tune a rule for each class on `tune_on`.


class TestSettings(DataSet):
    """A recipe's `test` table."""

    name: str = Field("results", pattern=r"^(results|table|figure)[\w-]*$")  # Of its files.
    protocol: str
    interval: Literal["bootstrap", "jackknife"] | None = None
    maestro: DataSet | None = None  # Cut into windows, whose scores are added up again.
    tune_on: DataSet | None = None
    rows: dict[str, Row] = {"": Row()}
    metadata: str | None = None
    by: tuple[str, ...] = ()  # Columns of the metadata. Each of their values gets its figures.
    # For a column of free text, each group and the pattern that finds it. The rest are "other".
    categories: dict[str, dict[str, re.Pattern[str]]] = {}


class Test:
    """A test with its data. That is read before any training, so that a mistake shows at once."""

    def __init__(self, settings: TestSettings, data: Path) -> None:
        find_protocol(settings.protocol)
        if any(row.grid for row in settings.rows.values()) and not settings.tune_on:
            raise EarmarkError("A row with a grid needs test.tune_on.")
        self.settings = settings
        self.files, self.reference = _read_labelled("test", settings, data)
        self.maestro = self.tune_on = None
        if settings.maestro:
            self.maestro = _read_labelled("maestro", settings.maestro, data)
        if settings.tune_on:
            self.tune_on = _read_labelled("tune_on", settings.tune_on, data)
        self.groups = {column: _read_groups(settings, column, data) for column in settings.by}

    def predict(self, folder: Path, row: Row) -> tuple[dict[str, Scores], Decoder]:
        """Score the test set with one model, and choose the decoder for those scores."""
        model = load_model(folder, device=fastest_device(folder))
        model.profile = model.profile.changed(hop=row.hop, stitch=row.stitch, floor=row.floor)
        decoder = row.decoder or model.decoder
        if row.grid and self.tune_on:
            files, reference = self.tune_on
            scores = _score_files(model, files)
            tuned = tune(
                reference, scores, metric="psds1_macro", grid=row.grid, sharing="per-class"
            )
            decoder = tuned.decoder
        scores = _score_files(model, self.files)
        if self.maestro:
            for name, path in self.maestro[0].items():
                scores.update(_score_windows(model, name, path))
        return scores, decoder


def _read_labelled(name: str, dataset: DataSet, data: Path) -> Labelled:
    files, events = read_data_set(name, dataset, data)
    if not events:
        raise EarmarkError(f"{name} needs labels with at least one event.")
    list(in_threads(read_rate, files.values()))  # Each file must open.
    return files, events


def _read_groups(settings: TestSettings, column: str, data: Path) -> dict[str, list[str]]:
    """Make the table of each recording's groups that `evaluate` takes as its metadata."""
    groups = read_metadata(existing(data, [settings.metadata or "metadata.csv"])[0], column)
    if patterns := settings.categories.get(column):
        for name, values in groups.items():
            text = re.sub(r"[_\W]+", " ", " ".join(values))
            matches = (group for group, pattern in patterns.items() if pattern.search(text))
            groups[name] = [next(matches, "other")]
    return {"filename": list(groups), column: [";".join(values) for values in groups.values()]}


def _score_files(model: Model, files: dict[str, Path]) -> dict[str, Scores]:
    return dict(zip(files, in_threads(model.score, files.values(), model.threads), strict=True))


def _score_windows(model: Model, name: str, path: Path) -> Iterator[tuple[str, Scores]]:
    """The model hears each window as a clip like any other, and is not told where it is from."""
    rate = model.manifest.sample_rate
    samples, length, hop = read_audio(path, rate), MAESTRO_WINDOW * rate, MAESTRO_HOP * rate
    for start in range(0, max(1, len(samples) - length + hop), hop):
        clip = samples[start : start + length]
        times = f"-{start * 100 // rate:06d}-{(start + len(clip)) * 100 // rate:06d}"
        yield without_audio_suffix(name) + times, model.score(clip, rate)


def run_test(tests: Sequence[Test], runs: Sequence[Sequence[Path]], output: Path) -> dict[str, Any]:
    """Evaluate each row. There is a test for each part, and each run has a model for each part."""
    first = tests[0]
    settings = first.settings
    evaluation = partial(
        evaluate,
        Events.concatenate([test.reference for test in tests]),
        protocol=settings.protocol,
        interval=settings.interval,
        maestro=first.maestro[1] if first.maestro else None,
    )
    results = {}
    for name, row in settings.rows.items():
        log.info(f"Testing: {name}." if name else "Testing.")
        with metered(output / f"energy-{settings.name}.csv") as energy:
            estimates = [_estimate(tests, models, row) for models in runs]
        if energy["kwh"]:
            energy["kwh"] /= len(runs)
        results[name] = evaluation(estimates).to_dict() | {"energy": energy}
        for column, table in first.groups.items():
            result = evaluation(estimates, metadata=table, by=column)
            results[name].setdefault("by", {})[column] = result.to_dict().get("groups", {})
            title = re.sub(r"[^a-z]+", "-", f"{name}{column}".lower())
            _plot_groups(result, output / f"{settings.name}-{title}.png")
    return results


def _estimate(
    tests: Sequence[Test], models: Sequence[Path], row: Row
) -> Events | dict[str, Scores]:
    """Pool one run's parts: as events for 2017's protocols, which have one threshold, or scores."""
    events: list[Events] = []
    processed: dict[str, Scores] = {}
    for test, folder in zip(tests, models, strict=True):
        scores, decoder = test.predict(folder, row)
        if test.settings.protocol.startswith("dcase2017"):
            events.append(decoder.decode(scores))
        else:
            processed |= {name: decoder.process(clip) for name, clip in scores.items()}
    return processed or Events.concatenate(events)


def _plot_groups(result: Any, path: Path) -> None:
    from earmark.metrics.plots import intervals, save

    save(intervals({"all": result, **result.groups}, next(iter(result))), path)


# A recipe may need several models: for each class or fold, each seed, and each row of a table.

FolderName = Annotated[str, Field(pattern=r"^\w[\w .-]*$")]


class Experiment(Settings):
    """A recipe's `experiment` table. In the recipe, {part} and {sweep} stand for each in turn."""

    parts: tuple[FolderName, ...] = ()  # Their detections are pooled.
    runs: int = Field(1, ge=1, le=100)  # Each has its own seed, and their figures are averaged.
    sweep: tuple[FolderName, ...] = ()  # Each has its own row of figures.
    # With these settings laid over the recipe, each model is trained further.
    second_stage: dict[str, Any] = {}
    # So many times, all the runs are made anew, with the ones before as their `teachers`.
    rounds: int = Field(0, ge=0, le=10)


@dataclass(frozen=True)
class Outcome:
    """What `train_all` made.

    `models` has the folder of each model. `results` has the test's figures by the name of each
    row, as `results.json` has them. It is empty if the recipe has no test.
    """

    models: list[Path]
    results: dict[str, Any]


def run_experiment(
    settings: Mapping[str, Any],
    data: Path,
    output: Path,
    seed: int,
    began: float,
    module: Module | None = None,
) -> Outcome:
    """Train and test a recipe's models. Those that an earlier call finished are tested again."""
    settings = dict(settings)
    plan = Experiment.parse(settings.pop("experiment", {}), "The recipe's experiment")
    test_settings = settings.pop("test", None)
    parts, sweeps = plan.parts or ("",), plan.sweep or ("",)
    has_several_models = plan != Experiment()
    recipe = Recipe.parse(_fill_in(settings, parts[0], sweeps[0]), "The recipe")
    if plan.second_stage:
        second = _fill_in(overlaid(settings, plan.second_stage), parts[0], sweeps[0])
        Recipe.parse(second, "The recipe's second stage")
    if has_several_models and recipe.loop.machines > 1:
        raise EarmarkError("Several machines can train only one model in a call.")
    tests = []
    if test_settings:
        filled = (_fill_in(test_settings, part, "") for part in parts)
        tests = [Test(TestSettings.parse(keys, "The recipe's test"), data) for keys in filled]
    if has_several_models:
        if not (output / PLAN_FILE).exists() and stored_record(output):
            raise EarmarkError(f"{output} already exists. Choose a new folder, or remove it.")
        with writing(output / PLAN_FILE) as file:
            file.write(plan.model_dump_json(exclude={"second_stage"}) + "\n")
    trainer = _Trainer(plan, data, seed, began, module, has_several_models or bool(tests))

    models: list[Path] = []
    results: dict[str, Any] = {}
    for sweep in sweeps:
        by_part = [
            trainer.rounds(_fill_in(settings, part, sweep), output / sweep, part) for part in parts
        ]
        runs = list(zip(*by_part, strict=True))
        models += [folder for of_run in runs for folder in of_run]
        if tests:
            for row, figures in run_test(tests, runs, output / sweep).items():
                results[f"{sweep} {row}".strip() or "test"] = figures
    if tests:
        with writing(output / f"{tests[0].settings.name}.json") as file:
            json.dump(results, file, indent=2)
    return Outcome(models, results)


@dataclass
class _Trainer:
    plan: Experiment
    data: Path
    seed: int
    began: float
    module: Module | None  # The user's own network, from which each first stage starts.
    keeps_finished: bool

    def rounds(self, settings: dict[str, Any], home: Path, part: str) -> list[Path]:
        """Train one part's runs in every round and stage, and return the folders of the last."""
        plan, taught = self.plan, settings
        names = [f"run-{index + 1}" for index in range(plan.runs)]
        if not (plan.runs > 1 or plan.rounds or plan.second_stage):
            names = [""]
        for number in range(plan.rounds + 1):
            steps = home / f"round-{number}"
            folders = [(home if number == plan.rounds else steps) / name / part for name in names]
            for index, folder in enumerate(folders):
                seed = self.seed + number * plan.runs + index
                first = steps / "first-stage" / names[index] / part if plan.second_stage else folder
                self._train(taught, first, seed, self.module)
                if plan.second_stage:  # As in CP-JKU's system, it has no teachers.
                    start = {"start_from": str(first.resolve())}
                    self._train(overlaid(settings, plan.second_stage) | start, folder, seed, None)
            taught = settings | {"teachers": [str(folder.resolve()) for folder in folders]}
        return folders

    def _train(self, keys: dict[str, Any], folder: Path, seed: int, module: Module | None) -> None:
        if self.plan != Experiment():
            log.info("Model %s", folder)
        if not (self.keeps_finished and _is_finished(folder, keys, seed)):
            run(keys, self.data, folder, seed, self.began, module)
        self.began = time.time()  # Each model has its own minutes.


def _is_finished(folder: Path, settings: dict[str, Any], seed: int) -> bool:
    record = stored_record(folder) if (folder / MANIFEST).exists() else None
    return record is not None and (record.settings, record.seed) == (as_stored(settings), seed)


def _fill_in(value: Any, part: str, sweep: str) -> Any:
    """Replace {part} and {sweep} in every string of the settings."""
    if isinstance(value, dict):
        return {key: _fill_in(item, part, sweep) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fill_in(item, part, sweep) for item in value]
    if isinstance(value, str):
        return value.replace("{part}", part).replace("{sweep}", sweep)
    return value
