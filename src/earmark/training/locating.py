"""Finding times for weak labels, so that a network can learn from them as from strong ones.

A network that is taught only by pooling its frames may put a label anywhere within its sight, and
on short clips of dense events it does. So the times are settled first, with far less freedom:

1. Each clip is cut into pieces where its level rises and falls.
2. A piece is evidence for a label if the other clips that have a piece like it carry that label.
   Of its own clip's labels, it gets the one with the most evidence.
3. A linear classifier learns those pieces together with the clips' labels, and labels every piece
   again. It then learns from its own answers.
4. Neighbouring pieces of one label become an event.

The constants were chosen on finch song and synthetic scenes that no benchmark tests on.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
import torch
from scipy.ndimage import maximum_filter1d, median_filter, minimum_filter1d
from scipy.signal import find_peaks
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, normalize

from earmark.audio import read_audio, read_rate, stated_duration
from earmark.detection.features import FRAMES_A_SECOND, analysis_rate, over_floor, spectrogram
from earmark.events import Events, hardened, joined
from earmark.jobs import in_threads
from earmark.networks.convolutional import ConvNet
from earmark.networks.network import Network
from earmark.synthesis.bank import as_events, choose_held_out
from earmark.training.dataset import balanced
from earmark.training.discover import SourceManifest
from earmark.training.split import sufficient_share

log = logging.getLogger("earmark")


# Step 1. Times are frames of the spectrogram.

SURROUNDINGS = 25  # A frame is loud or quiet beside so many others.
CONTRAST_DB = 8  # A smaller rise or fall cuts nothing.
LONGEST_PIECE = 25
CELLS = 3  # A piece's spectrogram is kept as so many means, one after another.


class Pieces(NamedTuple):
    """A row for each piece of some clips."""

    clip: np.ndarray  # The index of its clip.
    spans: np.ndarray
    is_peak: np.ndarray  # Louder than its surroundings.
    is_pause: np.ndarray  # Quieter than them, and nearer to the noise floor than to them.
    # Three descriptions: its spectrogram, and embeddings that see little and much of its context.
    shape: np.ndarray
    near: np.ndarray
    far: np.ndarray

    @classmethod
    def of(cls, network: Network, rate: int, index: int, path: Path) -> Pieces:
        samples = read_audio(path, rate)
        levels = over_floor(spectrogram(samples, rate))
        edges, is_peak, is_pause = _cut(levels)
        onsets, lengths = edges[:-1], np.diff(edges)

        def means(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values, onsets, dtype=np.float32) / lengths[:, None].astype("f")

        places = onsets[:, None] + lengths[:, None] * (np.arange(3 * CELLS) + 0.5) / (3 * CELLS)
        cells = levels[places.astype(int)].reshape(len(onsets), CELLS, 3, -1).mean(axis=2)
        near, far = _embeddings(network, samples, rate, len(levels))
        return cls(
            np.full(len(onsets), index),
            np.column_stack([onsets, edges[1:]]),
            is_peak[onsets],
            is_pause[onsets],
            cells.reshape(len(onsets), -1).astype(np.float32),
            means(near),
            means(far),
        )

    def take(self, rows: np.ndarray) -> Pieces:
        return Pieces(*(column[rows] for column in self))


def _cut(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges between a clip's pieces, and whether each frame is in a peak, or in a pause."""
    level = 10 * np.log10((10 ** (levels / 10)).mean(axis=1))
    high, low = maximum_filter1d(level, SURROUNDINGS), minimum_filter1d(level, SURROUNDINGS)
    varies = high - low > CONTRAST_DB
    is_peak = median_filter(varies & (level > (high + low) / 2), 3)
    is_pause = median_filter(varies & (level < high / 2), 3) & ~is_peak
    # Sounds in a quick row have only an instant between them.
    short = 1, SURROUNDINGS // 2
    valleys = find_peaks(-level, prominence=CONTRAST_DB, wlen=SURROUNDINGS, plateau_size=short)[0]
    valleys = valleys[is_peak[valleys]]
    is_peak[valleys], is_pause[valleys] = False, True
    changes = np.flatnonzero(np.diff(is_peak) | np.diff(is_pause)) + 1
    edges = [
        np.linspace(first, stop, -((first - stop) // LONGEST_PIECE), endpoint=False)
        for first, stop in zip([0, *changes], [*changes, len(level)], strict=True)
    ]
    return np.concatenate([*edges, [len(level)]]).astype(int), is_peak, is_pause


@torch.no_grad()
def _embeddings(network: Network, samples: np.ndarray, rate: int, frames: int) -> list[np.ndarray]:
    """The near and the far embedding of each frame of the spectrogram."""
    settings, backbone = network.settings, network.backbone
    assert isinstance(backbone, ConvNet)
    heard = soxr.resample(samples, rate, settings.sample_rate)
    heard = np.pad(heard, (0, settings.frame_samples))
    near = backbone.near(network.front_end(torch.from_numpy(heard)[None]))
    rows = np.arange(frames) * settings.sample_rate // (FRAMES_A_SECOND * settings.frame_samples)
    both = near[0, :, 0].T, backbone.in_context(near)[0]
    return [own.numpy().take(rows, axis=0, mode="clip") for own in both]


LENGTH = 8  # Of a description, so that its values are about 1.
SHRINKAGE = 0.7  # Of a covariance, towards its mean variance.
FAR_WEIGHT = 0.5  # What lies around a piece can give its clip's labels away.


def _points(pieces: Pieces, is_sample: Tensor) -> Tensor:
    """The descriptions side by side, each whitened by the sample and then of one length."""
    parts = []
    for values in map(torch.from_numpy, (pieces.shape, pieces.near, pieces.far)):
        centred = values - values[is_sample].mean(dim=0)
        covariance = centred[is_sample].T.cov()
        covariance += (SHRINKAGE * covariance.diag().mean() + 1e-6) * torch.eye(len(covariance))
        whitened = centred @ torch.linalg.cholesky(covariance).inverse().T
        parts.append(LENGTH * normalize(whitened, dim=1))
    return torch.cat([parts[0], parts[1], FAR_WEIGHT * parts[2]], dim=1)


# Step 2. `tags` says which labels each clip has, as (clips, labels).

MOST_NEIGHBOURS = 200
SURPRISE = 0.02  # The chance that a clip with a piece just like a label's lacks that label.
CLEAR_EVIDENCE = 5.0


def _evidence(points: Tensor, clip: Tensor, tags: Tensor) -> Tensor:
    """For each piece and label, the log likelihood ratio of "it is that sound" to "it is not".

    If it is, the clips with the likest pieces have the label. If not, they have it by chance.
    """
    chance = (tags.sum(dim=0) + 0.5) / (len(tags) + 1)
    gains = torch.where(tags, (1 - SURPRISE * (1 - chance)) / chance, SURPRISE).log()
    evidence = []
    for rows in torch.arange(len(points)).split(500):
        likeness = points[rows] @ points.T
        by_clip = torch.full((len(rows), len(tags)), -torch.inf)
        by_clip.scatter_reduce_(1, clip.expand_as(likeness), likeness, "amax")
        by_clip[torch.arange(len(rows)), clip[rows]] = -torch.inf
        nearest = by_clip.topk(min(MOST_NEIGHBOURS, len(tags) // 2)).indices
        evidence.append(gains[nearest].cumsum(dim=1).amax(dim=1))  # Of the best number of clips.
    return torch.cat(evidence)


def _first_labels(points: Tensor, pieces: Pieces, tags: Tensor) -> Tensor:
    """Which pieces have which label, by the evidence."""
    clip = torch.from_numpy(pieces.clip)
    evidence = _evidence(points, clip, tags) * tags[clip]
    is_clear = evidence > CLEAR_EVIDENCE
    # A label that nearly every clip has can gather no clear evidence. It gets the other peaks.
    best = torch.from_numpy(np.quantile(evidence.numpy(), 0.99, axis=0))
    is_rest = (best < CLEAR_EVIDENCE) & (evidence > 0.4 * best)
    is_rest &= torch.from_numpy(pieces.is_peak)[:, None] & ~is_clear.any(dim=1, keepdim=True)
    return _only_the_best(evidence, is_clear, pieces) | is_rest


def _only_the_best(scores: Tensor, is_enough: Tensor, pieces: Pieces) -> Tensor:
    is_best = scores == scores.amax(dim=1, keepdim=True)
    return is_enough & is_best & ~torch.from_numpy(pieces.is_pause)[:, None]


# Step 3.

ROUNDS = 2
STEPS = 60
POOLING_POWER = 3  # A clip's score is nearly that of its surest piece.


def _classifier(points: Tensor, pieces: Pieces, tags: Tensor) -> torch.nn.Module:
    """Learn a map from points to logits."""
    clip, labelled = torch.from_numpy(pieces.clip), _first_labels(points, pieces, tags)
    for _ in range(ROUNDS):
        linear = torch.nn.Linear(points.shape[1], tags.shape[1])
        torch.nn.init.zeros_(linear.weight)
        torch.nn.init.constant_(linear.bias, -2.0)
        optimizer = torch.optim.AdamW(linear.parameters(), 0.05, weight_decay=0.3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
        for _ in range(STEPS):
            logits = linear(points)
            of_pieces = binary_cross_entropy_with_logits(
                logits, labelled.float(), pos_weight=torch.tensor(3.0)
            )
            of_clips = binary_cross_entropy_with_logits(_pooled(logits, clip), tags.float())
            optimizer.zero_grad()
            (10 * of_pieces + of_clips).backward()
            optimizer.step()
            schedule.step()
        logits = linear(points).detach().masked_fill(~tags[clip], -torch.inf)
        labelled = _only_the_best(logits, logits > 0, pieces)
    return linear.requires_grad_(False)


def _pooled(logits: Tensor, clip: Tensor) -> Tensor:
    """Each clip's logits. Its pieces' probabilities are weighed by a power of themselves."""
    weights = (POOLING_POWER * logsigmoid(logits.double())).exp()
    totals = torch.zeros(int(clip.max()) + 1, logits.shape[1], dtype=torch.float64)
    on, off = (totals.index_add(0, clip, weights * x.sigmoid()) + 1e-100 for x in (logits, -logits))
    return (on.log() - off.log()).float()


# Step 4.

# If the usual label lies in peaks for this share of its time, each peak is an event, as birdsong is
# labelled. Otherwise short pauses belong to the event, as in DESED.
SYLLABLE_SHARE = 0.9


def _spans(pieces: Pieces, logits: np.ndarray, are_syllables: bool) -> list[tuple[float, float]]:
    """One label's events in a clip that has it, in seconds."""
    is_on = logits > 0
    if not (is_on & ~pieces.is_pause).any():
        is_on[(logits - 1e3 * pieces.is_pause).argmax()] = True
    sounds = joined(pieces.spans[is_on & ~pieces.is_pause])
    if are_syllables:
        return [(a, b) for a, b in (sounds / FRAMES_A_SECOND).tolist() if b - a > 0.025]
    spans = []
    for first, stop in joined(pieces.spans[is_on]):  # A pause counts only between two sounds.
        inside = sounds[(sounds[:, 0] >= first) & (sounds[:, 1] <= stop)] / FRAMES_A_SECOND
        spans += [(inside.min(), inside.max())] if len(inside) else []
    end = pieces.spans.max() / FRAMES_A_SECOND
    return [(onset, min(offset, end)) for onset, offset in as_events(spans)]


def locate(network: Network, files: Mapping[str, Path], weak: Events, sample: int) -> Events:
    """Give times to the weak labels of these clips. It learns from the first so many."""
    labels, rows_of = sorted(set(weak.label)), weak.rows_by_recording()
    tags = torch.tensor(np.array([np.isin(labels, weak.label[rows_of[name]]) for name in files]))
    rate = analysis_rate(max(map(read_rate, files.values())))
    by_clip = list(
        in_threads(lambda pair: Pieces.of(network, rate, *pair), enumerate(files.values()))
    )
    pieces = Pieces(*map(np.concatenate, zip(*by_clip, strict=True)))
    clip = torch.from_numpy(pieces.clip)
    points = _points(pieces, clip < sample)
    learnt_from = pieces.take(pieces.clip < sample)
    classifier = _classifier(points[clip < sample], learnt_from, tags[:sample])
    logits = classifier(points).masked_fill(~tags[clip], -torch.inf).numpy()

    frames = np.diff(pieces.spans) * (logits > 0) * ~pieces.is_pause[:, None]
    shares = frames[pieces.is_peak].sum(axis=0) / frames.sum(axis=0).clip(1)
    are_syllables = bool(np.median(shares) > SYLLABLE_SHARE)
    rows, first = [], 0
    for name, own, present in zip(files, by_clip, tags, strict=True):
        for column in np.flatnonzero(present.numpy()):
            spans = _spans(own, logits[first : first + len(own.clip), column], are_syllables)
            rows += [(name, onset, offset, labels[column]) for onset, offset in spans]
        first += len(own.clip)
    return Events.from_rows(rows, dict.fromkeys(files))


# What a run makes of a source with weak labels.

LEAST_CLIPS = 20
LONGEST_CLIP = 120  # Seconds.
SAMPLE_SECONDS = 2400  # To learn from. The work of step 2 grows with the square of this.
SECONDS_A_MINUTE = 1800  # Of audio, for each minute of the run. That takes about a tenth of it.


def with_times(
    source: SourceManifest, network: Network, held_out_share: float, minutes: float
) -> list[SourceManifest]:
    """The clips to train on, with times for their labels, and those that are held out, without.

    A source whose labels cannot be located comes back as it is.
    """
    if not source.is_weak or source.settings.partial_labels or len(source.files) < LEAST_CLIPS:
        return [source]
    assert source.events is not None
    if source.events.reviewed:  # Like partial labels, these do not say what a clip lacks.
        return [source]
    durations = in_threads(stated_duration, source.files.values())
    seconds = dict(zip(source.files, durations, strict=True))
    weak = hardened(source.events)
    if max(seconds.values()) > LONGEST_CLIP or set(weak.label) != set(source.labels):
        return [source]

    tags = {name: set(weak.label[rows]) for name, rows in weak.rows_by_recording().items()}
    held = _held_out(tags, held_out_share)
    # A clip that cannot be read stays with those, whose decoding reports it.
    held |= {name for name in tags if not seconds[name]}
    order = balanced({name: own for name, own in tags.items() if name not in held})
    if len(order) < LEAST_CLIPS / 2:
        return [source]
    ends = np.cumsum([seconds[name] for name in order])
    count, sample = np.searchsorted(ends, [minutes * SECONDS_A_MINUTE, SAMPLE_SECONDS], "right")
    files = {name: source.files[name] for name in order[: max(LEAST_CLIPS, count)]}
    if len(files) < len(order):
        log.info("%s is sampled: %.0f minutes of it are used.", source.name, ends[len(files)] / 60)
    events = locate(network, files, weak, int(sample))
    log.info("The labels have no times, so %d events were located for them.", len(events))
    located = SourceManifest(source.name, source.settings.changed(held_out=0), files, events)
    if not held:
        return [located]
    only_validation = source.settings.changed(share=0, held_out=1)
    files = {name: path for name, path in source.files.items() if name in held}
    return [located, SourceManifest("held out", only_validation, files, source.events.within(held))]


def _held_out(tags: Mapping[str, set[str]], share: float) -> set[str]:
    if not share:
        return set()

    def choose(share: float) -> set[str]:
        return set(choose_held_out(tags, share, least_kept=1))

    def count_labels(share: float) -> int:
        return sum(len(tags[name]) for name in choose(share))

    return choose(sufficient_share(share, count_labels))
