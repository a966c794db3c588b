"""How a network learns from its batches."""

import math
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class LoopSettings:
    # The run ends at `steps`, at `epochs` or when its minutes are up, whichever is first.
    steps: int | None = None
    epochs: float | None = None  # One is a pass over the source that would run out first.
    batch: int = 16  # On each device.
    accumulate: int = 1  # Batches in a step.

    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = 0.005
    weight_decay: float = 0.1
    layer_decay: float = 1.0  # Each layer of the backbone learns at this times the next one's rate.
    frozen: tuple[str, ...] = ()  # Parts that do not learn, such as backbone or backbone.blocks.0.
    gradient_norm: float | None = None
    warm_up: Literal["linear", "exponential"] = "linear"
    warm_up_share: float = 0.03  # A share is of the whole run.
    warm_up_steps: int | None = None  # Instead of the share.
    decay: Literal["linear", "cosine", "quarter cosine", "none"] = "linear"
    decay_from: float = 0.0  # It begins at this share, or when the warm-up ends.
    least_rate: float = 0.0

    targets: Literal["centre", "cover"] = "centre"  # A frame's centre is in an event, or any of it.
    positive_weight: float = 3.0  # An active frame counts so many times as much as an idle one.
    class_weights: dict[str, float] = field(default_factory=dict)
    clip_loss_weight: float = 0.1  # For examples with times. Those without count in full.
    # From frames to a clip: by the network's attention, by a softmax of each label's own logits,
    # or by weighing probabilities with a power of themselves, which suits weak labels.
    pooling: Literal["attention", "peak", "power"] = "peak"
    pooling_power: float = 0.25  # At 1, only the most telling part of a sound is found.
    consistency_weight: float = 0.0  # Of the mean teacher. Its ramp is exp(-5 (1 - t / T)^2).
    ramp_share: float = 0.2
    teacher_decay: float = 0.999

    mixup_share: float = 0.0  # Of the batches.
    # A mean of the bands' energies or of their levels, with labels weighed alike; or their sum,
    # with the labels of both.
    mixup: Literal["energies", "levels", "sum"] = "sum"
    mixup_alpha: float = 0.2
    warp_share: float = 0.0  # Batches in which 60 to 100% of the bands are stretched to fill all.
    # The teacher does not see these four.
    gain_db: float = 0.0
    tone_db: float = 0.0
    masked_bands: int = 10  # The most that a mask hides, in half of the examples.
    masked_frames: int = 0  # Of the front end.

    device: str = "auto"  # Or cpu, cuda or mps.
    devices: int = 1  # On each machine.
    machines: int = 1
    precision: Literal["auto", "float32", "mixed"] = "auto"  # Mixed on a CUDA device.
    workers: int | None = None  # Threads that prepare batches. They do not change the result.
    checkpoint_seconds: float = 60.0

    def __post_init__(self) -> None:
        counts = (self.batch, self.accumulate, self.devices, self.machines)
        if min(counts) < 1 or any(n is not None and n <= 0 for n in (self.steps, self.epochs)):
            raise ValueError(
                "steps, epochs, batch, accumulate, devices and machines must be over 0"
            )
        if not (0 <= self.warm_up_share < 1 and 0 <= self.decay_from < 1 and self.ramp_share >= 0):
            raise ValueError("shares of the run must be from 0 to under 1")
        if min(self.learning_rate, self.mixup_alpha, self.layer_decay, self.positive_weight) <= 0:
            raise ValueError("the rates, mixup_alpha and positive_weight must be over 0")

    def rate(self, step: int, progress: float) -> float:
        """The learning rate at a step, counted from 0, that is at a share of the run."""
        stride = progress / step if step else 1 / (self.steps or 1000)
        end = self.warm_up_steps * stride if self.warm_up_steps else self.warm_up_share
        if self.warm_up == "exponential":
            factor = ramp(progress, end)
        else:
            factor = min(1.0, (progress + stride) / max(end, stride))
        begin = max(end, self.decay_from)
        fallen = (progress - begin) / (1 - begin) if progress > begin else 0.0
        factor *= {
            "linear": 1 - fallen,
            "cosine": (1 + math.cos(math.pi * fallen)) / 2,
            "quarter cosine": math.cos(math.pi * fallen / 2),
            "none": 1.0,
        }[self.decay]
        return max(self.least_rate, self.learning_rate * factor)


def ramp(progress: float, end: float) -> float:
    return math.exp(-5 * (1 - progress / end) ** 2) if progress < end else 1.0
