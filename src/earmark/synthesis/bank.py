"""A bank of clips."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from earmark.synthesis.activity import Span, as_events, loud_spans


@dataclass(eq=False)
class Clip:
    """One sound. For a background, `labels` are the classes that it is likely to hold."""

    name: str
    sound: np.ndarray | Callable[[], np.ndarray]  # Or how to decode it, when it is first needed.
    labels: tuple[str, ...]
    source: str

    @property
    def samples(self) -> np.ndarray:
        sound = self.sound
        self.sound = sound = sound() if callable(sound) else sound
        return sound


@dataclass(frozen=True)
class Bank:
    """Event clips of one label each, backgrounds to lay them over, and clips of no label."""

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
        """When a clip is active. A silent one counts as active throughout, and adds nothing."""
        if clip.name not in self._activity:
            spans = as_events(loud_spans(clip.samples, self.sample_rate)[0])
            self._activity[clip.name] = spans or [(0, len(clip.samples) / self.sample_rate)]
        return self._activity[clip.name]

    def split(self, share: float, *, backgrounds: bool = False) -> tuple[Bank, Bank]:
        """Two banks that share no source of events, nor if asked of backgrounds.

        Clips cut from one recording sound alike, so whole sources go to the second bank: about
        `share` of each label's, and at least one. The choice depends on their names alone.
        """
        groups = [*self.by_label.values(), self.others, self.backgrounds if backgrounds else []]
        held = {source for clips in groups for source in chosen((c.source for c in clips), share)}

        def part(aside: bool) -> Bank:
            def own(clips: list[Clip]) -> list[Clip]:
                return [clip for clip in clips if (clip.source in held) == aside]

            beds = own(self.backgrounds) if backgrounds else self.backgrounds
            return replace(self, events=own(self.events), backgrounds=beds, others=own(self.others))

        return part(False), part(True)


def shuffled(names: Iterable[str]) -> list[str]:
    """The distinct names in an order that looks random, and that other names do not change."""
    return sorted(set(names), key=lambda name: (zlib.crc32(name.encode(errors="replace")), name))


def chosen(names: Iterable[str], share: float) -> list[str]:
    """About `share` of the distinct names, and at least one."""
    order = shuffled(names)
    return order[: max(1, round(share * len(order)))]
