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

type ProfileName = Literal["offline", "live"]


def decoder_file(profile: ProfileName) -> str:
    return f"decoder-{profile}.json"


class Profile(Settings):
    """How long audio is cut into windows and put together again. Lengths are seconds."""

    window: float = Field(gt=0, le=3600)
    hop: float = Field(gt=0)
    stitch: Literal["mean", "max"] = "mean"
    floor: float = Field(0.3, ge=0, le=1)
    # Go on starting windows after one has reached the end, as RealDESED's own code does.
    past_end: bool = False
    # Instead of stitching, settle each frame once so much more has been heard. For live audio.
    look_ahead: float | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _leaves_no_gap(self) -> Self:
        if self.hop > (most := self.window - (self.look_ahead or 0)):
            raise ValueError(f"the hop must not exceed {most:g} s, or windows would leave gaps")
        return self


class Manifest(Settings):
    format_version: Literal[1] = 1
    labels: tuple[str, ...]  # None at all for a backbone without a head.
    sample_rate: int = Field(ge=1_000, le=10_000_000)
    frame_samples: int = Field(gt=0)
    first_frame_offset: int = 0  # The sample at which frame 0 begins.
    variable_length: bool  # Whether the graph takes any whole number of frames.
    offline: Profile
    live: Profile
    parameters: int | None = None
    macs: int | None = None  # Multiply-accumulates for 10 s, without the front end.
    # `networks` builds the PyTorch network from these. Detection needs only the graph.
    front_end: dict[str, Any] = {}
    architecture: dict[str, Any] = {}
    frozen: dict[str, Any] | None = None
    attention: bool = False
    gate: dict[str, Any] | None = None
    nearby_frames: int = 0
    nearby_share: float = 0.4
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
