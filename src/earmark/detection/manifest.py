"""`model.json`: what a model folder says about itself."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from earmark.decoding.decoder import Decoder
from earmark.errors import EarmarkError, some
from earmark.names import match_labels
from earmark.settings import Settings

MANIFEST = "model.json"
GRAPH = "model.onnx"
WEIGHTS = "weights.safetensors"

ProfileName = Literal["offline", "live"]


def decoder_file(profile: ProfileName) -> str:
    return f"decoder-{profile}.json"


class Profile(Settings):
    """How long audio is cut into windows and put together again. Lengths are seconds."""

    window: float = Field(gt=0, le=3600)
    hop: float = Field(gt=0)
    stitch: Literal["mean", "max"] = "mean"
    floor: float = Field(0.3, ge=0, le=1)

    @model_validator(mode="after")
    def _leaves_no_gap(self) -> Self:
        if self.hop > self.window:
            raise ValueError(f"the hop must not exceed the window of {self.window:g} s")
        return self


class Manifest(Settings):
    format_version: Literal[1] = 1
    labels: tuple[str, ...] = Field(min_length=1)
    sample_rate: int = Field(ge=1_000, le=10_000_000)
    frame_samples: int = Field(gt=0)
    first_frame_offset: int = 0  # The sample at which frame 0 begins.
    variable_length: bool  # Whether the graph takes any whole number of frames.
    offline: Profile
    live: Profile
    # `networks` builds the PyTorch network from these two. Detection needs only the graph.
    front_end: dict[str, Any] = {}
    architecture: dict[str, Any] = {}
    provenance: dict[str, Any] = {}


def replace_rules(folder: Path, profile: ProfileName, tuned: Decoder) -> None:
    """Give a model the tuned rules. The labels that were not tuned keep theirs."""
    labels = Manifest.load(folder / MANIFEST).labels
    pairs = match_labels(labels, list(tuned.labels))
    if not pairs:
        raise EarmarkError(f"The model in {folder} has none of the labels {some(tuned.labels)}.")
    path = folder / decoder_file(profile)
    before = Decoder.load(path)
    rules = before.labels | {label: tuned.labels[other] for label, other in pairs.items()}
    before.changed(labels=rules).save(path)
