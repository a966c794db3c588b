"""From a batch to its losses: augmentation, the student network, and its mean teacher."""

import copy
import hashlib
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate, logsigmoid

from earmark.errors import EarmarkError
from earmark.files import replacing
from earmark.networks.convolutional import Crnn, random_spans
from earmark.networks.frontend import LogMel
from earmark.networks.network import Network
from earmark.training.dataset import Batch
from earmark.training.recipe import LoopSettings

CLIPS_AT_ONCE = 4  # In the front end on a CPU, whose spectra are far larger than its bands.


# Augmentation. Mel frames are (batch, frames, bands).


@dataclass(frozen=True)
class Mixup:
    """One draw of partners and weights, which serves the inputs and the targets alike."""

    partner: Tensor  # For each row of the batch, the row that is mixed into it.
    weight: float
    partner_weight: float
    is_sum: bool = False  # Then a mixture has the labels of both in full.

    @classmethod
    def draw(cls, groups: Sequence[int | None], settings: LoopSettings) -> Mixup | None:
        """Partners are of the same group. A row without a group is its own partner."""
        if torch.rand(()) >= settings.mixup_share:
            return None
        partner = torch.arange(len(groups))
        for group in sorted({group for group in groups if group is not None}):
            rows = torch.tensor([row for row in range(len(groups)) if groups[row] == group])
            partner[rows] = rows[torch.randperm(len(rows))]
        if settings.mixup == "sum":
            return cls(partner, 1.0, 10 ** -float(torch.rand(())), is_sum=True)
        beta = torch.distributions.Beta(settings.mixup_alpha, settings.mixup_alpha)
        weight = float(beta.sample())
        return cls(partner, max(weight, 1 - weight), min(weight, 1 - weight))

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight * x + self.partner_weight * x[self.partner]

    def labels(self, targets: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        mixed = torch.maximum(targets, targets[self.partner]) if self.is_sum else self(targets)
        return mixed, torch.minimum(known, known[self.partner])


def filter_augment(energies: Tensor, settings: LoopSettings, magnitude: bool) -> Tensor:
    """Give each example a random gain, and a random smooth curve over the bands."""
    count, _, bands = energies.shape
    random = 2 * torch.rand(count, 1, 7, device=energies.device) - 1
    tone = interpolate(random[..., 1:], bands, mode="linear", align_corners=True)
    decibels = settings.gain_db * random[..., :1] + settings.tone_db * tone
    return energies * torch.exp(decibels * math.log(10) / (20 if magnitude else 10))


def frequency_warp(mel: Tensor) -> Tensor:
    """Stretch one random run of bands to fill them all."""
    _, frames, bands = mel.shape
    width = int(bands * (0.6 + 0.4 * torch.rand(())))
    first = int(torch.randint(bands - width + 1, ()))
    run = mel[:, None, :, first : first + width]
    return interpolate(run, (frames, bands), mode="bicubic", align_corners=True)[:, 0]


def spec_augment(mel: Tensor, settings: LoopSettings) -> Tensor:
    """In half of the examples, a run of bands and one of frames become the example's mean."""
    if not (settings.masked_bands or settings.masked_frames):
        return mel
    count, frames, bands = mel.shape
    band_mask = random_spans(count, bands, settings.masked_bands, mel.device)[:, None]
    frame_mask = random_spans(count, frames, settings.masked_frames, mel.device)[..., None]
    is_masked = torch.rand(count, 1, 1, device=mel.device) < 0.5
    return torch.where((band_mask | frame_mask) & is_masked, mel.mean((1, 2), True), mel)


# The losses. Each is a mean over the examples that know anything, whose unknown cells count as 0.


def _masked_mean(losses: Tensor, weights: Tensor) -> Tensor:
    examples = weights.flatten(1).any(dim=1).sum().clamp(min=1)
    return (losses * weights).sum() / (examples * losses[0].numel())


def frame_loss(logits: Tensor, targets: Tensor, known: Tensor, positive: float) -> Tensor:
    """Cross-entropy in which an active frame counts `positive` times as much as an idle one."""
    weight = logits.new_tensor(positive)
    each = binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=weight)
    return _masked_mean(each, known)


def clip_loss(logits: Tensor, targets: Tensor, known: Tensor) -> Tensor:
    return _masked_mean(binary_cross_entropy_with_logits(logits, targets, reduction="none"), known)


def consistency_loss(student: Tensor, teacher: Tensor, known: Tensor) -> Tensor:
    """The squared difference of probabilities, from logits."""
    return _masked_mean((student.sigmoid() - teacher.sigmoid()) ** 2, known)


def pooled_logits(logits: Tensor, pooling: str, power: float) -> Tensor:
    """Pooling without attention: (batch, frames, labels) to (batch, labels)."""
    if pooling == "peak":
        return (logits * logits.detach().softmax(dim=1)).sum(dim=1)
    log_on, log_off = logsigmoid(logits), logsigmoid(-logits)
    # With weights w = p^power, the odds of sum(w p) / sum(w) are sum(w p) / sum(w (1 - p)).
    log_weights = power * log_on
    return (log_weights + log_on).logsumexp(dim=1) - (log_weights + log_off).logsumexp(dim=1)


def ramp_up(progress: float, end: float) -> float:
    """The mean teacher's ramp, which reaches 1 when the run's progress reaches `end`."""
    return math.exp(-5 * (1 - progress / end) ** 2) if progress < end else 1.0


# The student and its teacher.


@dataclass
class EmbeddingCache:
    """The output of a backbone that does not learn, kept on disk for the crops that come again."""

    folder: Path
    bytes_left: float

    @torch.no_grad()
    def __call__(
        self, embed: Callable[[Tensor], Tensor], samples: Tensor, keys: Sequence[str]
    ) -> Tensor:
        """Values are rounded to 16 bits also when new, so the cache does not change a run."""
        paths = {row: self._path(key) for row, key in enumerate(keys) if key}
        found = {row: np.load(path) for row, path in paths.items() if path.exists()}
        missing = [row for row in range(len(keys)) if row not in found]
        for rows in batched(missing, 1 if samples.device.type == "cpu" else 32, strict=False):
            found |= zip(rows, embed(samples[list(rows)]).half().cpu().numpy(), strict=True)
        for row in missing:
            if row in paths and self.bytes_left >= found[row].nbytes:
                self.bytes_left -= found[row].nbytes
                content = io.BytesIO()  # Given a path, NumPy would not say why a write failed.
                np.save(content, found[row])
                with replacing(paths[row]) as draft:
                    draft.write_bytes(content.getbuffer())
        values = np.stack([found[row] for row in range(len(keys))])
        return torch.from_numpy(values).to(samples.device).float()

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"


class Learner(nn.Module):
    """Maps a batch to its named losses."""

    class_weights: Tensor

    def __init__(
        self,
        network: Network,
        labels: tuple[str, ...],
        settings: LoopSettings,
        cache: EmbeddingCache,
    ) -> None:
        super().__init__()
        self.network, self.settings, self.cache = network, settings, cache
        parts = dict(network.named_modules())
        for name in settings.frozen:
            if not name.startswith("backbone") or name not in parts:
                raise EarmarkError(f"loop.frozen names {name!r}, which is no part of the backbone.")
            parts[name].requires_grad_(False)
        if network.attention and settings.pooling != "attention":
            network.attention.requires_grad_(False)
        if settings.pooling == "attention" and not network.attention:
            raise EarmarkError("Pooling by attention needs network.attention = true.")
        self.head_only = "backbone" in settings.frozen
        # These weights are the same when a run goes on, so a checkpoint need not hold them.
        fixed = settings.frozen if settings.fused_rate else ("frozen", *settings.frozen)
        self.frozen_prefixes = tuple(f"network.{name}." for name in fixed)
        if settings.fused_rate:
            if not network.frozen or self.head_only:
                raise EarmarkError("loop.fused_rate needs a CRNN that learns, with frozen_from.")
            network.frozen.requires_grad_(True)
        self.teacher = None
        if settings.consistency_weight:  # It shares the embeddings of any frozen backbone.
            self.teacher = copy.deepcopy(network, {id(network.frozen): None}).requires_grad_(False)
        weights = [settings.class_weights.get(label, 1.0) for label in labels]
        self.register_buffer("class_weights", torch.tensor(weights), persistent=False)

    def train(self, mode: bool = True) -> Learner:
        """The teacher is in training mode too, with its own batch statistics."""
        super().train(mode)
        for name in self.settings.frozen:
            self.network.get_submodule(name).eval()
            if self.teacher:
                self.teacher.get_submodule(name).eval()
        return self

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        settings, weights = self.settings, self.class_weights
        *arrays, _, _ = batch
        samples, targets, known, clip_targets, clip_known, annotated, consistent = (
            torch.from_numpy(array).to(weights.device) for array in arrays
        )
        frame_count = targets.shape[1]
        has_times = known.flatten(1).any(dim=1, keepdim=True)
        clip_known = clip_known * torch.where(has_times, settings.clip_loss_weight, 1.0)
        mixup = Mixup.draw(batch.mixup_groups, settings)
        frozen = self._frozen_embeddings(samples, batch.keys, frame_count)
        teacher_mel = student_mel = None
        if not self.head_only:
            teacher_mel, student_mel = self._augment(samples, mixup)
        if mixup:
            frozen = None if frozen is None else mixup(frozen)
            targets, known = mixup.labels(targets, known)
            clip_targets, clip_known = mixup.labels(clip_targets, clip_known)

        def predict(network: Network, mel: Tensor | None) -> tuple[Tensor, Tensor]:
            """The logits of the frames and of the clips."""
            embeddings = frozen if mel is None else network.from_mel(mel, frozen)[1]
            assert embeddings is not None
            logits = network.logits(embeddings).float()
            if settings.pooling == "attention":
                clips = network.clip_probabilities(logits, embeddings, annotated).logit(1e-7)
            else:
                clips = pooled_logits(logits, settings.pooling, settings.pooling_power)
            return logits[:, :frame_count], clips

        teacher_output = None
        if self.teacher and consistent.any():  # Before the student, whose activations are kept.
            with torch.no_grad():
                teacher_output = predict(self.teacher, teacher_mel)
        frames, clips = predict(self.network, student_mel)
        losses = {
            "frames": frame_loss(frames, targets, known * weights, settings.positive_weight),
            "clips": clip_loss(clips, clip_targets, clip_known * weights),
        }
        if teacher_output:
            teacher_frames, teacher_clips = teacher_output
            counted = annotated & consistent[:, None]
            losses["consistency"] = (
                consistency_loss(frames, teacher_frames, counted[:, None])
                + consistency_loss(clips, teacher_clips, counted)
            ) * (settings.consistency_weight * ramp_up(progress, settings.ramp_share))
        return losses

    def _frozen_embeddings(
        self, samples: Tensor, keys: tuple[str, ...], frame_count: int
    ) -> Tensor | None:
        """The output of a backbone that is frozen whole, or of a second one that a CRNN fuses."""
        network, backbone, second = self.network, self.network.backbone, self.network.frozen
        if self.head_only:
            return self.cache(lambda audio: network(audio)[1], samples, keys)
        if not second:
            return None
        if self.settings.fused_rate:
            return second(samples)
        assert isinstance(backbone, Crnn)
        return self.cache(lambda x: backbone.shortened(second(x), frame_count), samples, keys)

    def _augment(self, samples: Tensor, mixup: Mixup | None) -> tuple[Tensor, Tensor]:
        """The mel frames that the teacher sees, and those that the student sees."""
        settings, front_end = self.settings, self.network.front_end
        if not isinstance(front_end, LogMel):  # A user's own backbone takes the samples.
            samples = mixup(samples) if mixup else samples
            decibels = settings.gain_db * (2 * torch.rand_like(samples[:, :1]) - 1)
            return samples, samples * 10 ** (decibels / 20)
        parts = samples.split(CLIPS_AT_ONCE) if samples.device.type == "cpu" else [samples]
        energies = torch.cat([front_end.energies(part) for part in parts])
        if mixup and settings.mixup != "levels":
            energies = mixup(energies)
        views = [energies]  # While the two see the same, it is computed once.
        if settings.gain_db or settings.tone_db:
            views.append(filter_augment(energies, settings, front_end.settings.magnitude))
        views = [front_end.level(view) for view in views]
        if mixup and settings.mixup == "levels":
            views = [mixup(view) for view in views]
        if torch.rand(()) < settings.warp_share:
            views = list(frequency_warp(torch.cat(views)).chunk(len(views)))
        return views[0], spec_augment(views[-1], settings)

    @torch.no_grad()
    def update_teacher(self, steps_done: int) -> None:
        """Move the teacher towards the student, as a moving average of its weights."""
        if self.teacher:
            decay = min(1 - 1 / (steps_done + 1), self.settings.teacher_decay)
            for name, weight in self.teacher.named_parameters():
                weight.lerp_(self.network.get_parameter(name), 1 - decay)
