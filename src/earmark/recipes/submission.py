"""A package for DCASE 2024 Task 4: checking one against the rules, and adding a system to it."""

import logging
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from earmark.audio import AudioStream
from earmark.detection.model import MANIFEST, WEIGHTS, Manifest
from earmark.detection.published import PUBLISHED, load_model
from earmark.errors import EarmarkError, some
from earmark.files import digest, new_folder, replacing
from earmark.formats.score_files import ScoreFolder, open_scores, write_scores
from earmark.formats.text import read_text
from earmark.names import find_recordings, output_stems
from earmark.networks.export import load_network
from earmark.networks.network import Network, fastest_device
from earmark.scores import Scores
from earmark.settings import overlaid, read_settings
from earmark.training.run import metered

RUNS = 3
CLIPS = 2200  # In the evaluation set.
MOST_SYSTEMS = 4
LABELS = PUBLISHED["dcase2024"].labels
SYSTEM_LABEL = re.compile(r"([^\W_]+(-[^\W_]+)*_){2}task4_[1-9]")
# The keys that `meta.yaml` must have.
_NAME_KEYS = ("submission.label", "submission.name", "submission.abbreviation")
_SYSTEM_KEYS = (
    "system.description.input_sampling_rate",
    "system.description.acoustic_features",
    "system.complexity.total_parameters",
    "system.source_code",
    "results.devtest.desed.PSDS1",
    "results.devtest.maestro.mPAUC",
)
log = logging.getLogger("earmark")


# The rules of a DCASE 2024 Task 4 package, as far as they are known.


def output_names(label: str, run: int) -> tuple[str, str]:
    return f"{label}_run{run}.output", f"{label}_run{run}_unprocessed.output"


def evaluation_clips(audio: Path) -> dict[str, Path]:
    """Name the clips without their subfolders, because the task's output folders are flat."""
    return find_recordings(find_recordings([audio]).values())


def read_meta(path: Path) -> dict[str, Any]:
    try:
        meta = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise EarmarkError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(meta, dict):
        raise EarmarkError(f"{path} must hold keys and values.")
    return meta


def lookup(meta: Any, key: str) -> Any:
    """Look up a dotted key in nested tables. It is None if any part is missing."""
    for part in key.split("."):
        meta = meta.get(part) if isinstance(meta, dict) else None
    return meta


def author_problems(meta: dict[str, Any]) -> Iterator[str]:
    """Check the part of `meta.yaml` that its authors write."""
    for key in _NAME_KEYS:
        text = lookup(meta, key)
        if not isinstance(text, str) or not text or "baseline" in text.lower():
            yield f"{key} must be given, and must not contain the word baseline."
    if isinstance(label := lookup(meta, "submission.label"), str) and not SYSTEM_LABEL.fullmatch(
        label
    ):
        yield "submission.label must have the four parts of Author_Affiliation_task4_1."
    authors = lookup(meta, "submission.authors")
    authors = authors if isinstance(authors, list) else []
    if not all(lookup(author, "firstname") and lookup(author, "lastname") for author in authors):
        yield "Each of submission.authors needs a firstname and a lastname."
    if sum(lookup(author, "corresponding") is True for author in authors) != 1:
        yield "One of submission.authors must have corresponding: true."


def problems(task: Path, audio: Path | None = None) -> Iterator[str]:
    """Check a package. With the evaluation set's `audio`, check the score files' names too."""
    if not task.is_dir():
        raise EarmarkError(f"There is no folder {task}.")
    if not any(path.read_bytes().startswith(b"%PDF") for path in task.glob("*.pdf")):
        yield f"{task} has no technical report in PDF."
    systems = sorted(p for p in task.iterdir() if p.is_dir() and not p.name.startswith("."))
    if not 1 <= len(systems) <= MOST_SYSTEMS:
        yield f"{task} must hold from 1 to {MOST_SYSTEMS} systems, a folder each."
    clips = set(output_stems(evaluation_clips(audio)).values()) if audio else None
    for system in systems:
        for check in (_meta_problems(system), _output_problems(system, clips)):
            try:
                yield from (f"{system.name}: {problem}" for problem in check)
            except EarmarkError as error:
                yield str(error)


def _meta_problems(system: Path) -> Iterator[str]:
    if not any(system.rglob("*.csv")):
        yield "CodeCarbon's CSV files are missing."
    meta = read_meta(system / f"{system.name}.meta.yaml")
    yield from author_problems(meta)
    if lookup(meta, "submission.label") != system.name:
        yield "submission.label must be the folder's name."
    for key in _SYSTEM_KEYS:
        parent, _, last = key.rpartition(".")
        table = lookup(meta, parent)
        if not isinstance(table, dict) or last not in table:
            yield f"meta.yaml lacks {key}."
        elif key.startswith("results") and not isinstance(table[last], int | float):
            yield f"{key} must be a number."


def _output_problems(system: Path, clips: set[str] | None) -> Iterator[str]:
    names = [name for run in range(1, RUNS + 1) for name in output_names(system.name, run)]
    for name in names:
        if not (system / name).is_dir():
            yield f"{name} is missing."
            continue
        scores = open_scores(system / name)
        if len(scores) != CLIPS:
            yield f"{name} has {len(scores)} score files, and the evaluation set {CLIPS} clips."
        if clips and (odd := sorted(set(scores) ^ clips)):
            yield f"{name} and the audio differ in {some(odd)}."
        if wrong := [clip for clip, found in scores.items() if set(found.labels) != set(LABELS)]:
            yield f"In {name}, {some(wrong)} do not have exactly the {len(LABELS)} classes."


# A system's folder in a DCASE 2024 Task 4 package.


def add_system(
    folders: Sequence[Path],
    audio: Path,
    about: Path,
    task: Path,
    report: Path | None = None,
    baseline: Path | None = None,
) -> Path:
    """Write a system's folder into the package `task`, from the training runs in `folders`.

    Its `meta.yaml` has the runs' figures and costs, with all that the file `about` says over them.
    """
    given = read_meta(about)
    if found := list(author_problems(given)):
        raise EarmarkError(f"{about}: {' '.join(found)}")
    label, models = lookup(given, "submission.label"), _models(folders)
    meta = overlaid(_measured(folders, models, baseline), given)
    files = evaluation_clips(audio)
    if report:
        copy = task / f"{label.rpartition('_')[0]}.technical_report.pdf"
        ours = digest(report)
        if copy.exists() and digest(copy) != ours:
            raise EarmarkError(f"This would replace {copy}, which is another report. Move it away.")

    with new_folder(task / label) as draft:
        (draft / "codecarbon").mkdir()
        for run, folder in enumerate(models, 1):
            log.info("Scoring %d clips with %s.", len(files), folder)
            with metered(draft / f"codecarbon/run{run}_evaluation.csv"):
                _write_scores(folder, files, [draft / name for name in output_names(label, run)])
        for name, table in _energy_tables(folders, models, baseline).items():
            if table.exists():
                shutil.copyfile(table, draft / f"codecarbon/{name}.csv")
        text = yaml.safe_dump(meta, sort_keys=False, allow_unicode=True)
        (draft / f"{label}.meta.yaml").write_text(text, encoding="utf-8")
        if report:
            with replacing(copy) as path:
                shutil.copyfile(report, path)
    return task / label


def _models(folders: Sequence[Path]) -> list[Path]:
    models = []
    for folder in folders:
        models += [folder] if (folder / MANIFEST).exists() else sorted(folder.glob("run-*"))
    if len(models) != RUNS or len({digest(model / WEIGHTS) for model in models}) != RUNS:
        raise EarmarkError(
            f"The task asks for {RUNS} runs with different seeds, not {some(models)}."
        )
    for model in models:
        if set(Manifest.load(model / MANIFEST).labels) != set(LABELS):
            raise EarmarkError(f"{model} does not have the task's {len(LABELS)} classes.")
    return models


def _write_scores(folder: Path, files: dict[str, Path], outputs: list[Path]) -> None:
    model = load_model(folder, device=fastest_device(folder))
    processed, raw = (ScoreFolder(output, files) for output in outputs)

    def write(name: str, stream: AudioStream) -> None:
        scores = model.score(stream)
        write_scores(raw.paths[name], scores)
        after = model.decoder.process(scores)  # Outside event boxes it is -inf.
        clipped = Scores(after.values.clip(0), after.labels, edges=after.edges)
        write_scores(processed.paths[name], clipped)

    list(model.for_each(write, {name: AudioStream.from_file(p) for name, p in files.items()}))


def _devtest(folder: Path) -> Any:
    path = folder / "results.json"
    result = lookup(read_settings(path), "test") if path.exists() else None
    if not (lookup(result, "metrics.psds1") and lookup(result, "metrics.mpauc")):
        raise EarmarkError(f"{folder} has no dev-test results. Train it by a dcase2024 recipe.")
    return result


def _energy_tables(
    folders: Sequence[Path], models: Sequence[Path], baseline: Path | None
) -> dict[str, Path]:
    """List CodeCarbon's tables by the names that they get in the package."""
    training, devtest = "training/energy-training.csv", "energy-results.csv"
    tables = {f"run{run}_training": model / training for run, model in enumerate(models, 1)}
    tables |= {f"devtest{number}": folder / devtest for number, folder in enumerate(folders, 1)}
    if baseline:
        tables |= {"baseline_training": baseline / training, "baseline_devtest": baseline / devtest}
    return tables


def _energy(folders: Sequence[Path], models: Sequence[Path]) -> dict[str, Any]:
    provenances = [Manifest.load(model / MANIFEST).provenance for model in models]
    training = [lookup(provenance, "costs.energy.training") or {} for provenance in provenances]
    return {
        "training_kwh": fmean(used.get("kwh") or 0 for used in training),
        "devtest_kwh": fmean(_devtest(folder)["energy"]["kwh"] or 0 for folder in folders),
        "cpu_estimated": any(used.get("cpu_estimated", True) for used in training),
    }


def _measured(folders: Sequence[Path], models: Sequence[Path], baseline: Path | None) -> Any:
    """Fill in the part of `meta.yaml` that the runs can tell."""
    manifest = Manifest.load(models[0] / MANIFEST)
    psds1, mpauc = (
        round(fmean(_devtest(folder)["metrics"][name]["value"] for folder in folders), 4)
        for name in ("psds1", "mpauc")
    )
    energy = _energy(folders, models)
    if baseline:
        energy["baseline"] = _energy([baseline], [baseline])
    return {
        "submission": {},
        "system": {
            "description": {
                "input_channels": "mono",
                "input_sampling_rate": manifest.sample_rate / 1000,
                "acoustic_features": "log-mel energies",
            },
            "complexity": {
                "total_parameters": manifest.parameters,
                "MACS": thop_macs(load_network(models[0]), manifest.offline.window),
                "energy_consumption": energy,
            },
            "source_code": None,
        },
        "results": {"devtest": {"desed": {"PSDS1": psds1}, "maestro": {"mPAUC": mpauc}}},
    }


# The challenge's rules ask for THOP's count of MACs. It misses the layers that it does not know,
# such as attention, so everywhere else Earmark gives `count_macs`.


class _AfterFeatures(nn.Module):
    """The part of a network that the challenge counts: no front end, and no frozen backbone."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = deepcopy(network, {id(network.frozen): None})

    def forward(self, mel: Tensor, frozen: Tensor | None) -> Tensor:
        logits, embeddings = self.network.from_mel(mel, frozen)
        has_attention = self.network.attention is not None
        return self.network.clip_probabilities(logits, embeddings) if has_attention else logits


@torch.no_grad()
def thop_macs(network: Network, window: float) -> int:
    """THOP's count for 10 s. A network of fixed length is counted on its `window`, and scaled."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="thop")  # About its own use of distutils.
        import thop
        from thop.vision.basic_hooks import count_convNd

    seconds = 10 if network.settings.variable_length else window
    samples = torch.zeros(1, round(seconds * network.settings.sample_rate))
    inputs = network.front_end(samples), network.frozen(samples) if network.frozen else None
    part = _AfterFeatures(network)
    # THOP would not know a subclass of a convolution.
    convs = {type(m): count_convNd for m in part.modules() if isinstance(m, nn.Conv2d)}
    macs, _ = thop.profile(part, inputs, custom_ops=convs, verbose=False)
    return round(macs * 10 / seconds)
