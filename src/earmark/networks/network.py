"""A whole network (front end, backbone and head), and the runtime that runs it in PyTorch.

A backbone maps (batch, mel frames, bands) to embeddings (batch, frames, width). Each kind has a
class of settings, which gives that `width`, the `stride` in mel frames, and a method to `build` it.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, max_pool1d

from earmark.detection.model import MANIFEST, Manifest, migrate_network
from earmark.errors import EarmarkError
from earmark.networks.convolutional import ConvNetSettings, CrnnSettings, MlpSettings
from earmark.networks.frontend import LogMel, MelSettings
from earmark.networks.pretrained import AtstSettings, BeatsSettings, MobileNetSettings

LIFT_CEILING = -2.0  # A logit. What was lifted stays under it, and so makes no event.
LARGEST_SIZE = 10_000


# What a network is made of. `model.json` and a recipe's `network` table have these keys.


@dataclass(frozen=True)
class OwnSettings:
    """A backbone that the user brought. It takes samples, so it has no front end."""

    name: Literal["own"] = "own"
    width: int = 0
    stride: int = 0  # In samples.

    def build(self, bands: int) -> nn.Module:
        raise ValueError("it is a user's own network, which runs only in ONNX Runtime on the CPU")


Architecture = (
    ConvNetSettings
    | AtstSettings
    | BeatsSettings
    | MobileNetSettings
    | CrnnSettings
    | MlpSettings
    | OwnSettings
)


@dataclass(frozen=True)
class Gate:
    """A filter that lowers a label's logits wherever that label has no sure frame nearby.

    On sounds that a network did not learn from, a weak score beside a strong one is likely right,
    and a weak score alone is likely wrong. The gate is not used in training, where the network
    would learn to undo it.
    """

    frames: int = 70  # How far "nearby" reaches on either side.
    sure: float = 2.0  # A logit. Events that are well above it stay as they are.
    power: float = 1.5  # How strongly the rest is lowered.
    smoothing: int = 1  # The result is a mean over so many frames on either side.
    # Release 0.2 instead lifted low logits by a share towards the highest within so many frames.
    # These two are here so that its models keep their scores.
    lift_frames: Annotated[int, Field(ge=0, le=LARGEST_SIZE)] = 0
    lift_share: float = 0.4

    def __post_init__(self) -> None:
        if min(self.frames, self.power, self.smoothing) < 0:
            raise ValueError("frames, power and smoothing must not be negative")

    def __call__(self, logits: Tensor) -> Tensor:
        """Filter logits of the shape (batch, labels, frames)."""
        if self.lift_frames:
            lifted = logits + self.lift_share * (_highest(logits, self.lift_frames) - logits)
            logits = torch.maximum(logits, LIFT_CEILING - _softplus(LIFT_CEILING - lifted))
        gated = logits - self.power * _softplus(self.sure - _highest(logits, self.frames))
        return avg_pool1d(gated, 2 * self.smoothing + 1, 1, self.smoothing, count_include_pad=False)


def _softplus(x: Tensor) -> Tensor:
    """ONNX Runtime's own takes four times as long."""
    return x.relu() + torch.log(1 + torch.exp(-x.abs()))


def _highest(logits: Tensor, reach: int) -> Tensor:
    return max_pool1d(logits, 2 * reach + 1, 1, reach)


@dataclass(frozen=True)
class FrozenSettings:
    """A second, pretrained backbone that is not trained. A CRNN fuses its embeddings."""

    front_end: MelSettings
    architecture: Architecture


@dataclass(frozen=True)
class NetworkSettings:
    sample_rate: Annotated[int, Field(ge=1000, le=10_000_000)] = 16000
    front_end: MelSettings | None = field(default_factory=MelSettings)
    architecture: Architecture = field(default_factory=ConvNetSettings)
    frozen: FrozenSettings | None = None
    attention: bool = False  # Whether the head can pool frames into clip scores by attention.
    gate: Gate | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, keys: Any) -> Any:
        return migrate_network(keys)  # A stopped run goes on with the recipe that began it.

    def __post_init__(self) -> None:
        if self.frozen and not isinstance(self.architecture, CrnnSettings):
            raise ValueError("only the crnn fuses a frozen backbone")
        if isinstance(self.architecture, OwnSettings) != (self.front_end is None):
            raise ValueError("every network but a user's own has a front end")
        sizes = [value for value in astuple(self.architecture) if isinstance(value, int | float)]
        largest = LARGEST_SIZE if self.front_end else math.inf
        if not all(0 <= size <= largest for size in sizes) or self.frame_samples < 1:
            raise ValueError(f"the architecture's sizes and strides must be up to {LARGEST_SIZE}")

    @property
    def frame_samples(self) -> int:
        return (self.front_end.hop if self.front_end else 1) * self.architecture.stride

    @property
    def bands(self) -> int:
        return self.front_end.bands if self.front_end else 0

    @property
    def variable_length(self) -> bool:
        """The other backbones see a whole window at once, and know only the length they learned."""
        return isinstance(self.architecture, ConvNetSettings)

    @property
    def near_reach(self) -> int | None:
        """The frames on either side whose samples `ConvNet.near` sees, if they are only a few."""
        mel = self.front_end
        if not (mel and isinstance(self.architecture, ConvNetSettings)):
            return None
        if mel.framing != "hop" or mel.preemphasis or mel.min_max or mel.span is not None:
            return None
        samples = self.architecture.near_reach * mel.hop + (mel.window - mel.hop) / 2
        return max(1, math.ceil(samples / self.frame_samples))


# The network.


class Network(nn.Module):
    """Maps (batch, samples) to logits and embeddings: (batch, frames, labels or width).

    With a `label_count` of 0 it has no head, and is only a backbone to start training from. A
    user's `own` backbone is given, and any other is built.
    """

    def __init__(
        self, settings: NetworkSettings, label_count: int, own: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.settings = settings
        architecture, bands = settings.architecture, settings.bands
        self.front_end: nn.Module = nn.Identity()
        if settings.front_end:
            self.front_end = LogMel(settings.front_end, settings.sample_rate)
        self.frozen = None
        self.backbone: nn.Module
        if own is not None:
            self.backbone = own
        elif frozen := settings.frozen:
            assert isinstance(architecture, CrnnSettings)
            self.frozen = nn.Sequential(
                LogMel(frozen.front_end, settings.sample_rate),
                frozen.architecture.build(frozen.front_end.bands),
            )
            self.frozen.requires_grad_(False).eval()
            self.backbone = architecture.build(bands, frozen.architecture.width)
        else:
            self.backbone = architecture.build(bands)
        self.attention = nn.Linear(architecture.width, label_count) if settings.attention else None
        self.head = nn.Linear(architecture.width, label_count) if label_count else None
        if self.head:
            # Most labels are absent most of the time. Starting there saves the first steps.
            nn.init.zeros_(self.head.weight)
            nn.init.constant_(self.head.bias, -4.0)

    def train(self, mode: bool = True) -> Network:
        super().train(mode)
        if self.frozen:
            self.frozen.eval()
        return self

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        return self.from_mel(self.front_end(samples), self.frozen(samples) if self.frozen else None)

    def from_mel(self, mel: Tensor, frozen: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Run what follows the front end. Training augments the mel frames in between."""
        embeddings = self.backbone(mel) if frozen is None else self.backbone(mel, frozen)
        if not self.settings.front_end:  # A user's backbone may give a few frames more or fewer.
            frames = torch.arange(mel.shape[1] // self.settings.frame_samples, device=mel.device)
            embeddings = embeddings.index_select(1, frames.clamp(max=embeddings.shape[1] - 1))
        return self.logits(embeddings), embeddings

    def logits(self, embeddings: Tensor) -> Tensor:
        logits = self.head(embeddings) if self.head else embeddings[..., :0]
        if self.settings.gate and not self.training:
            return self.settings.gate(logits.transpose(1, 2)).transpose(1, 2)
        return logits

    def clip_probabilities(
        self, logits: Tensor, embeddings: Tensor, known: Tensor | None = None
    ) -> Tensor:
        """Pool frames by attention as DCASE's baseline does, with a softmax over classes.

        A class that `known`, (batch, labels), does not mark draws no attention and scores 0.
        """
        assert self.attention, "The network was built without attention."
        known = torch.ones_like(logits[:, 0], dtype=torch.bool) if known is None else known
        attention = self.attention(embeddings).float().masked_fill(~known[:, None], -1e30)
        weights = attention.softmax(dim=2).clamp(min=1e-7)
        return (logits.sigmoid() * weights).sum(dim=1) / weights.sum(dim=1) * known


# Running a network in PyTorch, which is how detection uses a GPU.

_precision_lock = threading.Lock()
_earlier_precisions: list[tuple[str, str]] = []


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Turn cuDNN's TF32 off meanwhile. Its rounding would drown the front end's quiet bands.

    PyTorch's switches are for the whole process, so the last thread to leave puts them back.
    """
    cudnn: Any = torch.backends.cudnn
    with _precision_lock:
        _earlier_precisions.append((cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision))
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _precision_lock:
            cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = _earlier_precisions.pop()


def fastest_device(folder: Path) -> str:
    """Where the model in this folder runs best."""
    has_pytorch_network = Manifest.load(folder / MANIFEST).front_end is not None
    return "cuda" if has_pytorch_network and torch.cuda.is_available() else "cpu"


@dataclass(eq=False)
class _Call:
    samples: np.ndarray
    logits: np.ndarray | None = None


class TorchRuntime:
    """A runtime that gathers the windows of its callers' threads into batches.

    While one batch runs, other threads decode audio and queue their windows, from any file. Half
    precision is float16 on a GPU and bfloat16 on the CPU. The front end stays in float32.
    """

    def __init__(
        self, network: Network, device: str = "cpu", half: bool = False, batch: int | None = None
    ) -> None:
        try:
            self._device = torch.device(device)
            self._network = network.to(self._device).eval()
        except (RuntimeError, AssertionError) as error:
            raise EarmarkError(f"The device {device!r} cannot be used: {error}") from None
        self._half = half
        self._batch = batch or (2 if self._device.type == "cpu" else 32)
        self.concurrency = 2 * self._batch
        self._waiting: list[_Call] = []
        self._running = threading.Lock()

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        call = _Call(samples)
        self._waiting.append(call)
        with self._running:
            try:
                if call.logits is None:  # Otherwise an earlier caller's batch took it along.
                    self._run(self._batch_with(call))
            finally:
                self._waiting.remove(call)
        assert call.logits is not None
        return call.logits

    def _batch_with(self, call: _Call) -> list[_Call]:
        others = [
            other
            for other in self._waiting.copy()
            if other is not call
            and other.logits is None
            and other.samples.shape == call.samples.shape
        ]
        return [call, *others][: self._batch]

    def _run(self, calls: list[_Call]) -> None:
        samples = torch.from_numpy(np.concatenate([call.samples for call in calls]))
        autocast = torch.autocast(self._device.type, enabled=self._half)
        with torch.inference_mode(), exact_convolutions(), autocast:
            logits = self._network(samples.to(self._device))[0].float().cpu().numpy()
        for call, part in zip(calls, np.split(logits, len(calls)), strict=True):
            call.logits = part
