"""A whole training run: from a folder of audio to a model folder.

`run` is the outline. Below it are the folder in which a run keeps its state so that it can go on
after a kill, and the meter of its energy.
"""

import csv
import errno
import hashlib
import logging
import math
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from earmark import __version__
from earmark.detection.model import MANIFEST, WEIGHTS, Manifest
from earmark.detection.published import BUILTIN, load_model
from earmark.errors import EarmarkError
from earmark.files import remove_drafts, writing
from earmark.metrics.protocols import metric_names
from earmark.networks.export import describe, load_network
from earmark.networks.network import fastest_device
from earmark.networks.own import OwnNetwork
from earmark.settings import StoredSettings, overlaid
from earmark.training.dataset import LabelEncoder
from earmark.training.discover import SourceManifest, find_sources, model_labels
from earmark.training.few_marks import are_few_marks, asks_for_network, learn_with_find
from earmark.training.learner import EmbeddingCache, Learner
from earmark.training.loop import CHECKPOINT, EarlyStopping, Job, fit, make_fabric
from earmark.training.recipe import DEFAULT_MINUTES, MEAN_TEACHER, Recipe
from earmark.training.split import DataModule
from earmark.training.start import (
    Start,
    find_model,
    initial_network,
    own_network,
    settings_for_folder,
    settings_for_own,
)
from earmark.training.validate import Exporter, ValidationMetric

# The parts of a recipe that a model's provenance leaves out, because its folder has them already.
STORED_ELSEWHERE: Any = {"network": True, "offline": True, "live": True, "validation": {"plain"}}

log = logging.getLogger("earmark")


def run(
    settings: Mapping[str, Any],
    data: Path,
    output: Path,
    seed: int,
    began: float,
    module: torch.nn.Module | None = None,
) -> None:
    """Train one model. `settings` are a recipe's as given, and its minutes count from `began`.

    A user's own `module` takes the place of the model that the recipe starts from.
    """
    # Whatever can be wrong with the call shows before anything is written.
    given = Recipe.parse(settings, "The recipe")
    selected = {source.select for source in given.sources.values() if source.select}
    metric_names([given.validation.metric, *selected - {"accuracy"}])
    gpu = make_fabric(given.loop).device.type != "cpu"
    is_leader = given.loop.machines == 1 or int(os.environ.get("NODE_RANK", 0)) == 0
    if is_leader:
        stored_record(output)
    sources = find_sources(given, data)
    if not asks_for_network(settings) and are_few_marks(sources) and not stored_record(output):
        with _explaining_write_errors(output):
            return learn_with_find(sources, given, output)
    record = RunRecord(settings=as_stored(settings), seed=seed, data=_checksum(sources))
    if "network" not in settings and not given.sources:
        sources = [*_located(sources[0], given, output), *sources[1:]]
    recipe, start = _with_defaults(settings, given, sources, data, output, gpu, module)
    if not is_leader:
        with tempfile.TemporaryDirectory() as temporary:
            job, _ = _prepare(recipe, sources, start, data, Path(temporary), seed)
            fit(job)
        raise SystemExit(0)  # The first machine saves the model.

    with _explaining_write_errors(output), _workspace(output, record) as folder:
        baseline = None
        if recipe.baseline:
            baseline = Manifest.load(find_model(recipe.baseline, data) / MANIFEST)
        earlier = earlier_kwh(folder / "energy-training.csv")
        gpus = recipe.loop.devices if gpu else 0
        with metered(folder / "energy-training.csv", gpus) as training_energy:
            job, data_module = _prepare(recipe, sources, start, data, folder, seed)
            is_unseen = RunRecord.load(output / RUN).format_version > 1
            exporter = Exporter(data_module, folder / "draft", is_unseen)
            network = job.learner.network
            if isinstance(start, OwnNetwork):
                exporter.export(network)  # If that cannot be done, no time is spent on training.
            if recipe.minutes:
                reserved = exporter.estimate_seconds(network, recipe.minutes)
                deadline = began + 60 * recipe.minutes - reserved
                if deadline < time.time():
                    log.warning("Preparing took all the minutes, so it will hardly train.")
                job = replace(job, deadline=deadline)
            steps = fit(job)
        if training_energy["kwh"] is not None:
            training_energy["kwh"] += earlier

        log.info("Trained for %d steps. Exporting, and listening to what was held out.", steps)
        manifest = exporter.export(network)
        with metered(folder / "energy-validation.csv", gpus) as validation_energy:
            validation = exporter.validate(manifest)
        for note in validation["notes"]:
            log.warning(note)
        energy = {"training": training_energy, "validation": validation_energy}
        provenance = {
            "earmark": __version__,
            "seed": seed,
            "steps": steps,
            "recipe": as_stored(recipe.model_dump(mode="json", exclude=STORED_ELSEWHERE)),
            "validation": validation,
            "costs": _costs(manifest, energy),
        }
        if baseline and "costs" in baseline.provenance:
            provenance["baseline_costs"] = _costs(baseline, baseline.provenance["costs"]["energy"])
        manifest.changed(provenance=provenance).save(exporter.folder / MANIFEST)
        _publish(exporter.folder, output)


def _located(source: SourceManifest, given: Recipe, output: Path) -> list[SourceManifest]:
    """Weak labels get times, except in a stopped run of a release that gave them none."""
    if _is_of_version_1(output) or not source.is_weak:
        return [source]
    from earmark.training.locating import with_times  # No other run needs SciPy's filters.

    network, minutes = load_network(_builtin(output)), given.minutes or DEFAULT_MINUTES
    return with_times(source, network, given.data.held_out_share, minutes)


def _with_defaults(
    settings: Mapping[str, Any],
    given: Recipe,
    sources: Sequence[SourceManifest],
    data: Path,
    output: Path,
    gpu: bool,
    module: torch.nn.Module | None,
) -> tuple[Recipe, Start]:
    """The recipe with what it leaves open filled in, and what the network starts from."""
    name = given.start_from or ("none" if "network" in settings else "builtin")
    if _is_of_version_1(output):  # It keeps the frames that it began with.
        settings = {**settings, "frames_per_event": 8}
    start: Start
    if start := own_network(name, data, module):
        settings = settings_for_own(settings, start, sources, gpu, is_module=module is not None)
    else:
        # A run that starts from none still takes the built-in model's shape.
        folder = _builtin(output) if name in ("builtin", "none") else find_model(name, data)
        if name == "builtin" and folder == BUILTIN and _is_stopped(output) and given.loop.frozen:
            raise EarmarkError(
                f"Release 0.2 began the run in {output}, and kept no copy of the parts that it "
                "froze. Finish it with release 0.3. The model then opens in this one."
            )
        start = None if name == "none" else folder
        if start or "network" not in settings:
            settings = settings_for_folder(settings, folder, sources, gpu)
    defaults: dict[str, Any] = {}
    if any(source.events is None and not source.scores for source in sources):
        defaults["loop"] = MEAN_TEACHER
    if not (given.loop.steps or given.loop.epochs):
        defaults["minutes"] = DEFAULT_MINUTES
    recipe = Recipe.parse(overlaid(defaults, settings) | {"start_from": name}, "The recipe")

    kilohertz = recipe.network.sample_rate / 1000
    message = "Starting from %s, at %g kHz, with frames of %.3g ms."
    log.info(
        message, name if start else "nothing", kilohertz, recipe.network.frame_samples / kilohertz
    )
    return recipe, start


def _prepare(
    recipe: Recipe,
    sources: Sequence[SourceManifest],
    start: Start,
    data: Path,
    folder: Path,
    seed: int,
) -> tuple[Job, DataModule]:
    """Build the network, and decode and split the data."""
    labels, loop, rate = model_labels(recipe, sources), recipe.loop, recipe.network.sample_rate
    crop = round((recipe.crop or recipe.scenes.seconds) * rate)
    torch.manual_seed(seed)
    network = initial_network(recipe, labels, start, data, crop)
    encoder = LabelEncoder(labels, rate, recipe.network.frame_samples, crop, loop.targets)
    if "backbone" in loop.frozen:  # Crops that come again need their embeddings only once.
        repeating = {"crop_hop": crop / rate / 2, "noise_share": 0.0}
        sources = [replace(s, settings=s.settings.changed(**repeating)) for s in sources]
    shutil.rmtree(folder / "cache", ignore_errors=True)
    data_module = DataModule(recipe, sources, encoder, data, folder / "cache", seed)
    if recipe.teachers:
        folders = [find_model(name, data) for name in recipe.teachers]
        device = "cpu"
        if loop.device != "cpu" and all(fastest_device(own) == "cuda" for own in folders):
            device = "cuda"
        data_module.distil(load_model(folders, device=device))

    step_size = loop.batch * loop.accumulate * loop.devices * loop.machines
    epoch_steps = max(1, int(data_module.epoch_size / step_size))
    if loop.epochs:
        steps = min(loop.steps or math.inf, math.ceil(loop.epochs * epoch_steps))
        loop = loop.changed(steps=steps)
    early_stopping = None
    if selecting := [s for s in data_module.validation_sets if s.settings.select]:
        manifest = describe(network, labels=labels, offline=recipe.offline, live=recipe.live)
        early_stopping = EarlyStopping(
            ValidationMetric(selecting, manifest, encoder, recipe.decoder),
            every=math.ceil(recipe.validation.every_epochs * epoch_steps),
            patience=recipe.validation.patience,
            patient_until=round(recipe.validation.patient_epochs * epoch_steps),
        )
    cache = EmbeddingCache(folder / "cache", data_module.cache_bytes_left / loop.devices)
    learner = Learner(network, labels, loop, cache)
    job = Job(learner, data_module.samplers, folder, seed, early_stopping=early_stopping)
    return job, data_module


def _costs(manifest: Manifest, energy: dict[str, Any]) -> dict[str, Any]:
    return {"parameters": manifest.parameters, "macs": manifest.macs, "energy": energy}


# The output folder of a run that is under way. `model.json` comes last, and makes it a model.

RUN = "training/run.json"
BUILTIN_COPY = "builtin"  # A later release may go on with the run, and ship another model.
MODEL_KEYS = ("start_from", "frozen_from", "baseline", "teachers")
_HUB_NAME = re.compile(r"hf:\w[\w.-]*/\w[\w.-]*")
PATH_KEYS = ("audio", "labels", "reviewed", "bank", "backgrounds", "others", "scores")


class RunRecord(StoredSettings):
    """What a command must repeat to go on with a run."""

    newest_format = 2

    format_version: Literal[1, 2] = 2  # In 1, other rules chose frames and held-out data.
    settings: dict[str, Any]  # As given, without the defaults or private paths.
    seed: int
    data: str = ""  # A checksum of the recordings' names and labels.


def _checksum(sources: Sequence[SourceManifest]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        rows = [
            (recording, float(np.nan_to_num(onset)), float(np.nan_to_num(offset)), label)
            for recording, onset, offset, label, _ in source.events or ()
        ]
        digest.update(ascii([sorted(source.files), sorted(rows)]).encode())
        if (verdicts := source.verdicts) is not None:
            others = zip(map(ascii, verdicts), verdicts.extra["verdict"], strict=True)
            digest.update(ascii([sorted(others), sorted(verdicts.reviewed.items())]).encode())
    return digest.hexdigest()[:32]


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A model's folder is shared, so it names only the paths that lie within the data folder."""
    stored = to_jsonable_python(settings)
    stored |= {key: _model_name(stored[key]) for key in MODEL_KEYS if stored.get(key)}
    for table in (stored.get("data", {}), *stored.get("sources", {}).values()):
        table |= {key: _hidden_if_outside(table[key]) for key in PATH_KEYS if table.get(key)}
    return stored


def _model_name(name: str | list[str]) -> Any:
    if isinstance(name, list):
        return [_model_name(each) for each in name]
    return name if Path(name).name == name or _HUB_NAME.fullmatch(name) else _hidden(name)


def _hidden_if_outside(path: str | list[str]) -> Any:
    if isinstance(path, list):
        return [_hidden_if_outside(each) for each in path]
    return _hidden(path) if Path(path).anchor or ".." in Path(path).parts else path


def _hidden(path: str) -> str:
    """Enough to notice that a command gives another path, and too little to guess it from."""
    return f"private path {zlib.crc32(os.fsencode(path)) % 2**16:04x}"


def _is_stopped(output: Path) -> bool:
    return ((output / RUN).parent / CHECKPOINT).exists()


def _is_of_version_1(output: Path) -> bool:
    return _is_stopped(output) and RunRecord.load(output / RUN).format_version == 1


def _builtin(output: Path) -> Path:
    """The folder of the built-in model, as it was when the run began."""
    copy = (output / RUN).parent / BUILTIN_COPY
    return copy if _is_stopped(output) and copy.is_dir() else BUILTIN


def stored_record(output: Path) -> RunRecord | None:
    """The record of the run in a folder, or None if the folder is new. Any other is refused."""
    if (output / RUN).is_file():
        record = RunRecord.load(output / RUN)
        return record.changed(settings=as_stored(record.settings))  # Release 0.3 stored paths.
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise EarmarkError(f"{output} already exists. Choose a new folder, or remove it.")
    return None


@contextmanager
def _explaining_write_errors(output: Path) -> Iterator[None]:
    """Names the user's folder when any of a run's files cannot be written, whatever wrote it."""
    try:
        yield
    except OSError as error:
        ours, failed = output.resolve(), Path(error.filename or os.devnull).resolve()
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Make room, or lower cache_gigabytes"
        elif failed.is_relative_to(ours) or ours.is_relative_to(failed):
            remedy = "Choose another folder"
        else:
            raise
        raise EarmarkError(f"{output} cannot be written: {error.strerror}. {remedy}.") from None


@contextmanager
def _workspace(output: Path, record: RunRecord) -> Iterator[Path]:
    """The folder for a run's checkpoint, logs and cache. A run that never began leaves nothing."""
    folder, stored, existed = (output / RUN).parent, stored_record(output), output.exists()
    if (output / MANIFEST).exists():
        raise EarmarkError(f"{output} already exists. Choose a new folder, or remove it.")
    if stored and (folder / CHECKPOINT).exists():
        record = record.changed(format_version=stored.format_version)
        if record != stored:
            raise EarmarkError(
                f"{output} holds an unfinished run with other settings or data. Repeat the "
                "command that began it, or choose a new folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock", timeout=0).acquire()
    except Timeout:
        raise EarmarkError(f"Another run is training into {output}.") from None
    try:
        with lock:
            remove_drafts([output / RUN, folder / CHECKPOINT, *folder.glob("*.csv")])
            record.save(output / RUN)
            if not (folder / CHECKPOINT).exists():
                (folder / BUILTIN_COPY).mkdir(exist_ok=True)
                for name in (MANIFEST, WEIGHTS):
                    shutil.copyfile(BUILTIN / name, folder / BUILTIN_COPY / name)
            yield folder
        (folder / CHECKPOINT).unlink()
        shutil.rmtree(folder / BUILTIN_COPY, ignore_errors=True)
        (folder / "lock").unlink(missing_ok=True)
    finally:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        shutil.rmtree(folder / "draft", ignore_errors=True)
        if not ((folder / CHECKPOINT).exists() or (output / MANIFEST).exists()):
            shutil.rmtree(folder)
            if not (existed or any(output.iterdir())):
                output.rmdir()


def _publish(draft: Path, output: Path) -> None:
    """The cached audio goes first, so that no kill can leave it in a finished folder."""
    shutil.rmtree(draft.parent / "cache", ignore_errors=True)
    for path in sorted(draft.iterdir(), key=lambda path: path.name == MANIFEST):
        path.replace(output / path.name)


# Energy by CodeCarbon, offline, as DCASE asks for it.

# CodeCarbon's other columns tell the hardware, the system, the place and the local time.
ENERGY_COLUMNS = ("duration", "cpu_energy", "gpu_energy", "ram_energy", "energy_consumed")
SAVING_SECONDS = 15.0  # So that a killed run keeps its row.
CPU_COUNTERS = ("intel_rapl", "intel_power_gadget", "windows_emi")


@contextmanager
def metered(table: Path, gpus: int = 1) -> Iterator[dict[str, Any]]:
    """Measure a block's energy, and add a row to the CSV `table`. Nothing is sent anywhere.

    Only the first so many `gpus` count, because the others may be at somebody else's work. The
    dictionary that it gives is filled when the block ends.
    """
    from codecarbon import OfflineEmissionsTracker
    from codecarbon.output import BaseOutput

    earlier = _energy_rows(table)

    def save(used: Any) -> None:
        with writing(table) as file:
            writer = csv.DictWriter(file, ENERGY_COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows([*earlier, used.values])

    class SoFar(BaseOutput):
        def live_out(self, total: Any, delta: Any) -> None:
            with suppress(EarmarkError, OSError):  # The last save reports it.
                save(total)

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    logging.getLogger("codecarbon").disabled = True
    tracker = OfflineEmissionsTracker(
        country_iso_code="CAN",  # As in DCASE's rules. It affects emissions, and not energy.
        allow_multiple_runs=True,
        gpu_ids=(visible.split(",") if visible else list(range(gpus)))[:gpus],
        output_handlers=[SoFar()],
        measure_power_secs=SAVING_SECONDS,
        api_call_interval=1,  # Measurements between calls of the handlers.
        # These overrule any configuration file that would have it write a file or call a server.
        output_methods=[],
        output_dir=".",
        live_output_file=None,
        emissions_endpoint=None,
        electricitymaps_api_token="",  # None would let it take a token under its former name.
    )
    result: dict[str, Any] = {"kwh": None, "seconds": None}
    tracker.start()
    try:
        yield result
    finally:
        tracker.stop()
        if used := getattr(tracker, "final_emissions_data", None):
            save(used)
            result |= {"kwh": float(used.energy_consumed), "seconds": round(used.duration, 1)}
    # Memory's share is always an estimate, and the processor's is where it has no counters. No
    # public call says which way was used. Should these names change, it counts as an estimate.
    modes = [getattr(part, "_mode", None) for part in getattr(tracker, "_hardware", [])]
    result["cpu_estimated"] = not any(mode in CPU_COUNTERS for mode in modes)


def earlier_kwh(table: Path) -> float:
    """The energy of the earlier parts of a run, which were stopped or killed."""
    return sum(float(row["energy_consumed"]) for row in _energy_rows(table))


def _energy_rows(table: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(table.read_text("utf-8").splitlines())) if table.exists() else []
