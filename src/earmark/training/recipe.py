"""A recipe: everything about a training run except its data folder, seed and output.

All of training's defaults stand in this file. The classes give each key's base value. The last
part gives what a run puts in their place, such as the settings for fine-tuning that a run without
a recipe uses. Paths are relative to the data folder, and may hold wildcards.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from earmark.annotators import POWER, Strategy
from earmark.decoding.decoder import Decoder
from earmark.detection.model import Profile, fixed_windows
from earmark.networks.network import NetworkSettings
from earmark.settings import Settings
from earmark.synthesis.scenes import SceneSettings, Share, Weight

Positive = Annotated[float, Field(gt=0, le=1e6)]
Count = Annotated[int, Field(ge=0, le=10**12)]
OneOrMore = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]


# The data.


class DataSet(Settings):
    """Recordings and their labels. With labels, a recording that they do not list is left out."""

    audio: OneOrMore = (".",)
    labels: OneOrMore = ()
    label_column: str | None = None
    reviewed: str | None = None  # A label file of the spans that were listened to.
    only: re.Pattern[str] | None = None  # Found in the names of the recordings to use.
    without: re.Pattern[str] | None = None


class SourceSettings(DataSet):
    """One source of examples. Its files say whether labels are strong, weak or soft."""

    bank: str | None = None  # Instead of recordings: a subfolder of clips for each label.
    backgrounds: str | None = None
    others: str | None = None  # Clips that are of no label.
    scores: str | None = None  # Instead of labels: a folder of another model's frame scores.

    share: Weight = 1.0  # Of the batch, beside the other sources' shares.
    hours: float | None = Field(None, ge=0.001)  # The most to use.
    # A label becomes another. If it is among the recipe's `labels`, it also stays.
    mapping: dict[str, str] = {}
    annotates: OneOrMore | None = None  # By default, the labels that occur in the source.
    partial_labels: bool = False
    combine: Strategy = "weighted-reviewed"
    power: float = Field(POWER, ge=0, le=100)
    separate: bool = False  # Teach a gap of two frames between events of one class that touch.
    spread: bool = False  # Take a weak label to hold in every frame.

    by_length: bool = True  # Draw recordings by their length, or else equally.
    event_share: Share = 0.0  # Crops that are put on an event, of a class drawn equally.
    crop_hop: Positive | None = None  # Crops start on this grid, so that they come again.
    noise_share: Share = 0.0  # Crops with added noise. A tenth as many are only faint noise.
    mixes: bool | str = True  # Mixup within this source, none, or together with a named one.
    consistency: bool = True

    held_out: Share | None = None  # For validation. By default, `data.held_out_share`.
    group: re.Pattern[str] | None = None  # Names in which this finds the same stay together.
    stratum: re.Pattern[str] | None = None  # The share is held out for each thing that this finds.
    select: str | None = None  # A metric, or accuracy. The best sum over sources picks the weights.
    select_labels: OneOrMore | None = None


class DataSettings(Settings):
    """For a data folder that is read by its layout, when the recipe names no sources."""

    bank: str = "bank"
    backgrounds: str | None = None
    others: str | None = None
    label_column: str | None = None
    reviewed: str | None = None
    partial_labels: bool = False
    combine: Strategy = "weighted-reviewed"
    held_out_share: float = Field(0.15, ge=0, lt=1)


# Learning and validation.


class LoopSettings(Settings):
    """How the network learns from its batches."""

    # The run ends at `steps`, at `epochs` or when its minutes are up, whichever is first.
    steps: int | None = Field(None, ge=1, le=10**12)
    # An epoch is a pass over the source that would run out first.
    epochs: float | None = Field(None, gt=0, le=1e9)
    batch: int = Field(16, ge=1, le=2**16)  # On each device.
    accumulate: int = Field(1, ge=1, le=2**16)  # Batches in a step.

    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: Positive = 0.005
    weight_decay: Weight = 0.1
    # Each layer of the backbone learns at this times the next one's rate.
    layer_decay: float = Field(1.0, gt=0, le=10)
    frozen: tuple[str, ...] = ()  # Parts that do not learn, such as backbone or backbone.blocks.0.
    fused_rate: Weight = 0.0  # The backbone that a CRNN fuses learns at this times the rate.
    gradient_norm: Positive | None = None
    warm_up: Literal["linear", "exponential"] = "linear"
    warm_up_share: float = Field(0.03, ge=0, lt=1)  # A share is of the whole run.
    warm_up_steps: Count | None = None  # Instead of the share.
    decay: Literal["linear", "cosine", "quarter cosine", "none"] = "linear"
    decay_from: float = Field(0.0, ge=0, lt=1)  # Or when the warm-up ends, if that is later.
    least_rate: Share = 0.0

    targets: Literal["centre", "cover"] = "centre"  # A frame's centre is in an event, or any of it.
    positive_weight: Positive = 3.0  # An active frame counts so many times as much as an idle one.
    class_weights: dict[str, Weight] = {}
    clip_loss_weight: Weight = 0.1  # For examples with times. Those without count in full.
    # From frames to a clip: by the network's attention, by a softmax of each label's logits, or
    # by weighing probabilities with a power of themselves, which suits weak labels.
    pooling: Literal["attention", "peak", "power"] = "peak"
    # At 1, only the most telling part of a sound is found.
    pooling_power: float = Field(0.25, ge=0, le=100)
    consistency_weight: Weight = 0.0  # Of the mean teacher. Its ramp is exp(-5 (1 - t / T)^2).
    ramp_share: Weight = 0.2
    teacher_decay: Share = 0.999

    mixup_share: Share = 0.0  # Of the batches.
    # A mean of the bands' energies or of their levels, with labels weighed alike; or their sum,
    # with the labels of both.
    mixup: Literal["energies", "levels", "sum"] = "sum"
    mixup_alpha: Positive = 0.2
    warp_share: Share = 0.0  # Batches in which 60 to 100% of the bands are stretched to fill all.
    # The teacher does not see these four.
    gain_db: float = Field(0.0, ge=0, le=100)
    tone_db: float = Field(0.0, ge=0, le=100)
    masked_bands: Count = 10  # The most that a mask hides, in half of the examples.
    masked_frames: Count = 0  # Of the front end.

    device: str = "auto"  # Or cpu, cuda or mps.
    devices: int = Field(1, ge=1, le=256)  # On each machine.
    machines: int = Field(1, ge=1, le=256)
    precision: Literal["auto", "float32", "mixed"] = "auto"  # Mixed on a CUDA device.
    # Threads that prepare batches. They do not change the result.
    workers: int | None = Field(None, ge=0, le=256)
    checkpoint_seconds: Weight = 60.0


class ValidationSettings(Settings):
    """How the held-out data picks the weights and the decoders."""

    count: int = Field(300, ge=3, le=10**6)  # Scenes from a bank's held-out sources.
    scenes: SceneSettings = SceneSettings(seconds=20.0)
    metric: str = "psds1_macro"  # What the decoders are tuned for.
    sharing: Literal["auto", "shared", "per-class"] = "auto"
    # Tune the live decoder through the live windows, on so many clips. That is slow, so by default
    # it is tuned on the offline scores.
    live_count: int = Field(0, ge=0, le=10**6)
    # A tuned decoder takes its gaps and least lengths from this one, and must clearly beat it.
    plain: Decoder | None = None
    every_epochs: float = Field(1.0, gt=0, le=1e9)  # For sources that `select`.
    patience: int | None = Field(None, ge=1)  # Stop after so many checks without a gain...
    patient_epochs: float = Field(0.0, ge=0, le=1e9)  # ...counted from this epoch.


class Recipe(Settings):
    """The top level of a recipe's file."""

    labels: tuple[str, ...] = ()  # In output order. By default all that occur, sorted.
    data: DataSettings = DataSettings()
    sources: dict[str, SourceSettings] = {}
    scenes: SceneSettings = SceneSettings()
    cache_gigabytes: float = Field(8.0, ge=0.001)  # For decoded audio and embeddings together.

    # A model's name or folder, an encoder from Hugging Face, or none. By default builtin, unless
    # the recipe has a `network`.
    start_from: str | None = None
    frozen_from: str | None = None  # The model whose backbone a CRNN fuses.
    # Models whose mean labels the training audio again, for this share of each batch.
    teachers: tuple[str, ...] = ()
    teacher_share: float = Field(0.5, gt=0, lt=1)
    network: NetworkSettings = NetworkSettings()
    # Without a `network`, the starting model's is fitted to the data. These two overrule that.
    frame: float | None = Field(None, gt=0, le=10)
    sample_rate: int | None = Field(None, ge=1000, le=10_000_000)
    # Fitted frames get shorter until the shortest class spans about so many. With more, a step
    # covers less audio and the network sees less around each event, and it makes more mistakes.
    frames_per_event: float = Field(5.0, ge=1, le=100)

    crop: float | None = Field(None, gt=0, le=600)  # Seconds. By default those of `scenes`.
    minutes: Positive | None = None  # For the whole run.
    loop: LoopSettings = LoopSettings()
    validation: ValidationSettings = ValidationSettings()
    decoder: Decoder | None = None  # Instead of a tuned one.
    live_decoder: Decoder | None = None  # By default the same, if that is given.
    # The network sees a few seconds each way, so long windows need to overlap only a little.
    # A floor of 0 fades from one to the next.
    offline: Profile = Profile(window=60, hop=56, floor=0)
    live: Profile = Profile(window=4, hop=0.4, look_ahead=0.4)
    baseline: str | None = None  # A model trained on this machine, to show its energy beside ours.


# What a run puts in place of those base values. A key that the user sets overrules all of it.

DEFAULT_MINUTES = 10  # If neither steps nor epochs end the run.
# The two sources of a data folder that is read by its layout.
LABELLED_SOURCE = SourceSettings(share=0.75, separate=True, event_share=0.5, noise_share=0.25)
UNLABELLED_SOURCE = SourceSettings(share=0.25)
OWN_MODULE = {"frozen": [], "learning_rate": 0.001}  # It may have random weights.
MEAN_TEACHER = {"consistency_weight": 2.0, "teacher_decay": 0.99}  # If a source has no labels.


def fine_tuning_defaults(
    frame: float, fixed_window: float | None, *, gpu: bool, weak_labels: bool, frozen: bool
) -> dict[str, Any]:
    """The settings of a default run, which is any run whose recipe has no `network` table.

    `frame` is in seconds. `fixed_window` is the one length that the starting network takes, as the
    published ones do. It is None for a network like the built-in one, which takes any length.
    `frozen` says whether such a network's backbone stays as it is.
    """
    loop: dict[str, Any] = {
        "batch": 8,
        "learning_rate": 0.003,
        "positive_weight": 2.0,
        "mixup_share": 0.2,
        "gain_db": 8.0,
        "tone_db": 4.0,
        "masked_bands": 6,
    }
    if weak_labels:
        loop["pooling"] = "power"
    if fixed_window is None:
        if gpu:
            loop["batch"] = 32
        crop, hop = 200 * frame, max(10 * frame, 0.2)
        offline = {"window": 1500 * frame, "hop": 1300 * frame, "floor": 0}
        live = {"window": max(100 * frame, 5 * hop), "hop": hop, "look_ahead": hop}
    else:
        loop |= {"optimizer": "adamw", "weight_decay": 0.001, "decay": "cosine", "mixup_share": 0}
        loop["learning_rate"] = 1e-4
        if frozen:
            loop |= {"learning_rate": 0.01, "frozen": ["backbone"]}
        crop = fixed_window
        offline, live = (own.given() for own in fixed_windows(crop).values())
    scenes = {"warped_share": 0.15}
    return {"loop": loop, "scenes": scenes, "crop": crop, "offline": offline, "live": live}
