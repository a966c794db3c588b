"""A bank: the isolated clips that scenes are mixed from, and the rule for when a clip is active."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from earmark.audio import read_excerpts
from earmark.errors import EarmarkError, some
from earmark.formats.reading import read_metadata
from earmark.jobs import in_threads
from earmark.names import find_recordings, match_recordings, pick_labels

FRAME_SECONDS = 0.02
RANGE_DB = 25.0  # A frame is active if it lies within this of the clip's loudest.
SHORTEST_GAP = 0.15  # This and the next are DESED's annotation rules, in seconds.
SHORTEST_EVENT = 0.25
LONGEST_CLIP = 3600  # Only so many seconds of a clip are used.

type Span = tuple[float, float]


# The rule that says when an isolated sound is active, and so labels a synthetic scene.


def loud_spans(
    samples: np.ndarray, sample_rate: int, range_db: float = RANGE_DB
) -> tuple[list[Span], float]:
    """Find the runs of frames within `range_db` of the loudest, in seconds, and their RMS."""
    size = round(FRAME_SECONDS * sample_rate)
    frames = np.pad(samples, (0, -len(samples) % size)).reshape(-1, size)
    power = np.einsum("ij,ij->i", frames, frames) / size
    loud = power > power.max() * 10 ** (-range_db / 10)
    if not loud.any():
        return [], 0.0
    edges = np.flatnonzero(np.diff(loud, prepend=False, append=False)) * size
    runs = np.minimum(edges, len(samples)).reshape(-1, 2)
    level = np.sqrt(power[loud].sum() * size / np.diff(runs).sum())
    return [(onset, offset) for onset, offset in (runs / sample_rate).tolist()], float(level)


def as_events(spans: list[Span]) -> list[Span]:
    """Close the short gaps between one label's spans, and lengthen the short events."""
    events = [(onset, max(offset, onset + SHORTEST_EVENT)) for onset, offset in close_gaps(spans)]
    return close_gaps(events)


def close_gaps(spans: list[Span], under: float = SHORTEST_GAP) -> list[Span]:
    merged: list[Span] = []
    for onset, offset in sorted(spans):
        if merged and onset - merged[-1][1] < under:
            merged[-1] = (merged[-1][0], max(merged[-1][1], offset))
        else:
            merged.append((onset, offset))
    return merged


# Clips, and a bank of them.


@dataclass(eq=False)
class Clip:
    """One sound. `labels` are the classes that it is likely to hold. An event's own is first."""

    name: str
    sound: np.ndarray | Callable[[], np.ndarray]  # The samples, or a function that decodes them.
    labels: tuple[str, ...]
    source: str  # The recording or the speaker that it comes from.

    @property
    def samples(self) -> np.ndarray:
        sound = self.sound  # Read it once, because another thread may replace it.
        if callable(sound):
            self.sound = sound = sound()
        return sound


@dataclass(frozen=True)
class Bank:
    """Event clips of one label each, backgrounds to lay them over, and other clips of no label."""

    events: list[Clip]
    backgrounds: list[Clip]
    sample_rate: int
    others: list[Clip] = field(default_factory=list)
    _activity: dict[str, list[Span]] = field(default_factory=dict, repr=False)

    @cached_property
    def by_label(self) -> dict[str, list[Clip]]:
        clips = defaultdict(list)
        for clip in self.events:
            clips[clip.labels[0]].append(clip)
        return dict(sorted(clips.items()))

    @cached_property
    def by_name(self) -> dict[str, Clip]:
        return {clip.name: clip for clip in self.events + self.backgrounds + self.others}

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.by_label)

    def activity(self, clip: Clip) -> list[Span]:
        """Find when a clip is active. A silent one counts as active throughout."""
        if clip.name not in self._activity:
            spans = as_events(loud_spans(clip.samples, self.sample_rate)[0])
            self._activity[clip.name] = spans or [(0, len(clip.samples) / self.sample_rate)]
        return self._activity[clip.name]

    def where(self, keep: Callable[[Clip], bool]) -> Bank:
        return replace(
            self,
            events=list(filter(keep, self.events)),
            backgrounds=list(filter(keep, self.backgrounds)),
            others=list(filter(keep, self.others)),
        )

    def split(self, share: float, *, backgrounds: bool = False) -> tuple[Bank, Bank]:
        """Make two banks that share no source. Both keep all `backgrounds`, unless that is set.

        Clips cut from one recording sound alike, so whole sources go to the second bank: about
        `share` of each label's, and at least one. The choice depends on their names alone.
        """
        groups = [*self.by_label.values(), self.others, self.backgrounds if backgrounds else []]
        held_out: set[str] = set()
        for clips in groups:
            held_out.update(choose_held_out({clip.source: () for clip in clips}, share))
        shared = set() if backgrounds else set(self.backgrounds)
        return (
            self.where(lambda clip: clip in shared or clip.source not in held_out),
            self.where(lambda clip: clip in shared or clip.source in held_out),
        )


def shuffled(names: Iterable[str]) -> list[str]:
    """Put the distinct names in an order that looks random, and that other names do not change."""
    return sorted(set(names), key=lambda name: (zlib.crc32(name.encode(errors="replace")), name))


def choose_held_out(
    groups: Mapping[str, Collection[str]], share: float, least_kept: int = 0
) -> list[str]:
    """Choose about `share` of the groups, and at least one unless `least_kept` forbids it.

    Each group comes with the classes that it holds. Some group of every class is chosen, but never
    most of a class's groups. The choice depends on the names and classes alone.
    """
    order = shuffled(groups)
    wanted = min(max(1, round(share * len(order))), len(order) - least_kept)
    total = Counter(label for classes in groups.values() for label in classes)
    taken: Counter[str] = Counter()
    held: dict[str, None] = {}

    def take(name: str) -> bool:
        if name in held or any(2 * (taken[label] + 1) > total[label] for label in groups[name]):
            return False
        held[name] = None
        taken.update(groups[name])
        return True

    for label in sorted(total, key=lambda label: (total[label], label)):  # The rarest first.
        if not taken[label] and len(held) < 2 * wanted:
            for name in order:
                if label in groups[name] and take(name):
                    break
    for name in order:
        if len(held) < wanted:
            take(name)
    return list(held)


# Reading a bank from folders.


def read_bank(
    events: Path,
    backgrounds: Path | None,
    sample_rate: int,
    others: Path | None = None,
    labels: str | Sequence[str] = (),
) -> Bank:
    """List the clips in three folders. Each clip is decoded when it is first used.

    `events` has a subfolder for each label, of which `labels` may pick some. In each of the three,
    a `credits.tsv` may give a clip's `source`, and the labels that it `likely_holds`.
    """
    background_clips = _read_clips("backgrounds", backgrounds, sample_rate)
    other_clips = _read_clips("others", others, sample_rate)
    not_labels = {folder.resolve() for folder in (backgrounds, others) if folder}
    event_clips = [
        clip
        for clip in _read_clips("events", events, sample_rate)
        if (events / clip.labels[0]).resolve() not in not_labels
    ]
    if labels:
        wanted = pick_labels(labels, sorted({clip.labels[0] for clip in event_clips}))
        event_clips = [clip for clip in event_clips if clip.labels[0] in wanted]
    return Bank(event_clips, background_clips, sample_rate, other_clips)


def decoded(bank: Bank, seconds: float) -> Bank:
    """Decode the clips now. If they exceed `seconds`, each label keeps an equal part of that."""
    groups = [*bank.by_label.values(), bank.backgrounds, bank.others]
    samples_a_group = seconds * bank.sample_rate / len(groups)
    kept = set()
    for clips in groups:
        order = [bank.by_name[name] for name in shuffled(clip.name for clip in clips)]
        total = 0
        for index, length in enumerate(in_threads(lambda clip: len(clip.samples), order)):
            kept.add(order[index])
            total += length
            if total >= samples_a_group and index > 0:  # Two clips, so that one can be held out.
                break
    return bank.where(lambda clip: clip in kept)


def _read_clips(role: str, folder: Path | None, sample_rate: int) -> list[Clip]:
    if folder is None:
        return []
    if not folder.is_dir():
        raise EarmarkError(f"The folder {folder} does not exist.")
    files = dict(sorted(find_recordings([folder]).items()))
    sources = _read_credits(folder, files, "source")
    labels = _read_credits(folder, files, "likely_holds")
    if role == "events":
        if loose := [name for name in files if "/" not in name]:
            raise EarmarkError(f"In {folder}, move {some(loose)} into the subfolder of a label.")
        labels = {name: [name.split("/")[0], *labels.get(name, ())] for name in files}
    return [
        Clip(
            name=f"{role}/{name}",
            sound=partial(_decode, path, sample_rate),
            labels=tuple(labels.get(name, ())),
            source=",".join(sources.get(name, ())) or name,
        )
        for name, path in files.items()
    ]


def _decode(path: Path, sample_rate: int) -> np.ndarray:
    return next(read_excerpts(path, sample_rate, [(0, LONGEST_CLIP * sample_rate)]))


def _read_credits(folder: Path, files: dict[str, Path], column: str) -> dict[str, list[str]]:
    if not (folder / "credits.tsv").is_file():
        return {}
    cells = read_metadata(folder / "credits.tsv", column, required=False)
    return {
        name: [part.strip() for cell in cells[row] for part in cell.split(",") if part.strip()]
        for name, row in match_recordings(files, cells).items()
    }
