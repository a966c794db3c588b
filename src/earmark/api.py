"""The calls that join the layers: each picks a runtime or a recipe, and hands over."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from earmark.detection.manifest import ProfileName
from earmark.detection.model import Audio, Model, PathLike, model_folder
from earmark.errors import EarmarkError
from earmark.events import Events


def _need_train_extra(job: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "lightning", "onnxscript", "safetensors"))):
        raise EarmarkError(f"{job} needs PyTorch. In Earmark's folder, run: pip install '.[train]'")


def load_model(
    model: PathLike = "builtin", *, device: str = "cpu", profile: ProfileName = "offline"
) -> Model:
    """`builtin`, or a model folder. The CPU runs ONNX Runtime, and any other device PyTorch."""
    if profile not in ("offline", "live"):
        raise EarmarkError(f"There is no profile {profile!r}. Choose offline or live.")
    if device == "cpu":
        return Model.load(model, profile)
    _need_train_extra(f"The device {device!r}")
    from earmark.networks.folder import load_network
    from earmark.networks.runtime import TorchRuntime

    return Model.load(model, profile, TorchRuntime(load_network(model_folder(model)), device))


def detect(
    audio: Audio,
    sample_rate: int | None = None,
    *,
    model: PathLike | Model = "builtin",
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


def train(
    data: PathLike, output: PathLike, *, recipe: PathLike, seed: int = 0, steps: int | None = None
) -> Model:
    """Train a model by `recipe`, a name or a TOML file, and save it in the new folder `output`."""
    _need_train_extra("Training")
    from earmark.recipes import find_recipe
    from earmark.training.run import run

    run(find_recipe(recipe), Path(data), Path(output), seed, steps)
    return load_model(Path(output))
