"""The calls that join the layers: each picks a runtime or a recipe, and hands over."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from earmark.detection.ensemble import ensemble
from earmark.detection.manifest import ProfileName
from earmark.detection.model import Audio, Model
from earmark.detection.runtime import OnnxRuntime
from earmark.errors import EarmarkError
from earmark.events import Events
from earmark.files import PathLike
from earmark.pretrained.cache import int8_graph, model_folder, need_train_extra

if TYPE_CHECKING:
    from earmark.recipes.experiments import Outcome


def load_model(
    model: PathLike | Sequence[PathLike] = "builtin",
    *,
    device: str = "cpu",
    runtime: Literal["onnx", "torch"] | None = None,
    precision: Literal["float32", "half", "int8"] | None = None,
    profile: ProfileName = "offline",
) -> Model:
    """A model by its name or folder, or a list of those as an ensemble.

    A published model is downloaded the first time that it is named. The CPU runs ONNX Runtime in
    float32, and any other device PyTorch in half precision, unless told otherwise.
    """
    runtime = runtime or ("onnx" if device == "cpu" and precision != "half" else "torch")
    precision = precision or ("float32" if device.startswith("cpu") else "half")
    if profile not in ("offline", "live"):
        raise EarmarkError(f"There is no profile {profile!r}. Choose offline or live.")
    possible = {"onnx": ("float32", "int8") * (device == "cpu"), "torch": ("float32", "half")}
    if precision not in possible.get(runtime, ()):
        raise EarmarkError(
            f"{runtime} cannot run in {precision} on {device}. onnx runs float32 or int8 on the "
            "cpu, and torch runs float32 or half on any device."
        )
    if runtime == "torch":
        need_train_extra(f"Running PyTorch on {device!r}")

    def load(folder: Path) -> Model:
        if runtime == "torch":
            from earmark.networks.folder import load_network
            from earmark.networks.runtime import TorchRuntime

            return Model.load(
                folder, profile, TorchRuntime(load_network(folder), device, precision == "half")
            )
        return Model.load(
            folder, profile, OnnxRuntime(int8_graph(folder)) if precision == "int8" else None
        )

    names = [model] if isinstance(model, str | os.PathLike) else model
    return ensemble([load(model_folder(name)) for name in names])


def detect(
    audio: Audio,
    sample_rate: int | None = None,
    *,
    model: PathLike | Sequence[PathLike] | Model = "builtin",
    device: str = "cpu",
    channel: int | None = None,
    labels: Sequence[str] | None = None,
    threshold: float | None = None,
    **settings: Any,
) -> Events:
    """The events in a file, a folder, a list of either, or an array with its `sample_rate`.

    `labels`, `threshold` and the other settings are those of `Model.using`.
    """
    loaded = model if isinstance(model, Model) else load_model(model, device=device)
    chosen = loaded.using(labels=labels, threshold=threshold, **settings)
    return chosen.detect(audio, sample_rate, channel=channel)


def train(data: PathLike, output: PathLike, **options: Any) -> Model:
    """Train on the recordings and labels in `data`, and save the model in the new folder `output`.

    The options are those of `train_all`. Of a recipe's several models, this gives the first.
    """
    return load_model(train_all(data, output, **options).models[0])


def train_all(
    data: PathLike,
    output: PathLike,
    *,
    recipe: PathLike | None = None,
    variants: Sequence[str] = (),
    start_from: PathLike | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    runs: int | None = None,
    seed: int = 0,
    partial_labels: bool = False,
    reviewed: PathLike | None = None,
    label_column: str | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Outcome":
    """Every model of a `recipe`, which is a name or a TOML file, and the figures of its test.

    `settings` changes any of the recipe's keys, such as `{"loop.batch": 8}`.
    """
    began = time.time()
    need_train_extra("Training")
    from earmark.recipes.experiments import run_experiment
    from earmark.recipes.loading import load_recipe

    changes = {
        "start_from": start_from and os.fspath(start_from),
        "minutes": minutes,
        "loop.steps": steps,
        "loop.device": device,
        "experiment.runs": runs,
        "data.partial_labels": partial_labels or None,
        "data.reviewed": reviewed and str(Path(reviewed).absolute()),
        "data.label_column": label_column,
    }
    given = {key: value for key, value in changes.items() if value is not None}
    whole = load_recipe(recipe, variants, {**(settings or {}), **given})
    if whole.get("sources") and (partial_labels or reviewed or label_column):
        raise EarmarkError(
            "This recipe names its sources. Set partial_labels, reviewed or label_column in each."
        )
    return run_experiment(whole, Path(data), Path(output), seed, began)
