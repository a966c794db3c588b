"""A decoder turns frame scores into events, by one rule for each label.

All decoding goes through `StreamDecoder.push`. `Decoder` feeds it large blocks and collects the
events of a whole recording. `Tracker` feeds it live scores, and reports events as they happen.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from earmark.decoding.filters import (
    NO_SEGMENTS,
    BoxDecoder,
    Candidates,
    FrameDecoder,
    MedianFilter,
    Segments,
    bridged,
    changes,
    in_order,
)
from earmark.events import NO_THRESHOLD, SECOND, Events, microseconds
from earmark.files import PathLike
from earmark.formats.score_files import note_on_scores, open_scores
from earmark.names import match_labels
from earmark.scores import Scores
from earmark.settings import Settings, StoredSettings

# A box must exceed the threshold, and may have a confidence of 0. JSON cannot hold -inf.
_BELOW_ALL_BOXES = -1.0
BLOCK_VALUES = 1 << 18  # Scores decoded at a time: enough to be quick, and few enough for a cache.


# The settings, as a decoder file holds them.


class Rule(Settings):
    """How one label's scores become events. All lengths are seconds.

    `method` is one of these:

    - "none": an event is a run of frames whose scores are over `threshold`.
    - "median": the same, after a median filter of `length`. `ends` says how the filter extends
      the recording.
    - "hysteresis": as "median", but an event lasts until its score falls to `release` times the
      threshold.
    - "boxes": event boxes (cSEBBs) from a step filter of `length`, which are kept if their mean
      score is over `threshold`. A dip between two boxes is bridged if it is less than `absolute`
      below both peaks and within the ratio `relative` of both. None lifts either limit.

    With the first three, `box_length` is the step filter of the boxes that a threshold of 0 gives.

    Afterwards, events at most `max_gap` apart are merged, and those under `min_length` are dropped.
    """

    method: Literal["none", "median", "hysteresis", "boxes"] = "boxes"
    length: float = Field(0.5, ge=0, le=60)
    ends: Literal["mirror", "zero", "copy"] = "mirror"
    absolute: float | None = Field(1.0, ge=0)
    relative: float | None = Field(2.0, ge=0)
    release: float = Field(0.5, ge=0, le=1)
    threshold: float = 0.5
    max_gap: float = Field(0.0, ge=0, le=86400)
    min_length: float = Field(0.0, ge=0, le=86400)
    box_length: float | None = Field(None, gt=0, le=60, exclude_if=lambda value: value is None)

    @property
    def filter_length(self) -> int:
        """The length of the filter in microseconds."""
        return 0 if self.method == "none" else round(self.length * SECOND)

    @property
    def limits(self) -> tuple[float, float]:
        """The absolute and the relative limit for bridging, with infinity for no limit."""
        return (
            np.inf if self.absolute is None else self.absolute,
            np.inf if self.relative is None else self.relative,
        )

    @property
    def least_confidence(self) -> float:
        """The value that every event's confidence exceeds."""
        if self.method == "boxes" and self.threshold <= 0:
            return NO_THRESHOLD
        if self.method == "hysteresis":
            return min(self.threshold, self.threshold * self.release)
        return self.threshold

    def with_threshold(self, threshold: float) -> Rule:
        """Return the rule with another threshold.

        A threshold of 0 means every event box, because other methods would give one endless event.
        """
        if threshold != 0:
            return self.changed(threshold=threshold)
        boxes = self if self.method == "boxes" else Rule().changed(length=self.box_length)
        return boxes.changed(threshold=_BELOW_ALL_BOXES, max_gap=0, min_length=0)


def box_length_for(event: float) -> float | None:
    """The `box_length` for events that usually last so long, or None if the default suits them.

    A step filter that is longer than the events puts a box's edges far from theirs.
    """
    half = round(event / 2, 4)
    return half if 0 < half < Rule().length else None


class Decoder(StoredSettings):
    """Turns frame scores into events.

    `labels` maps a label to its `Rule`, and `default` is the rule for all other labels. If you give
    no `default`, those labels keep the rules of the model that the decoder is used with. `load` and
    `save` read and write a decoder file, and `earmark.tune` finds a decoder for your data.

        decoder = Decoder(default=Rule(method="median", length=0.2, threshold=0.4))
        events = decoder.decode(earmark.read_scores("scores/"))
    """

    format_version: Literal[1] = 1
    default: Rule = Rule()
    labels: dict[str, Rule] = {}

    @model_serializer(mode="wrap")
    def _without_unset_default(self, serialise: SerializerFunctionWrapHandler) -> Any:
        fields = serialise(self)
        if "default" not in self.model_fields_set:
            fields.pop("default", None)
        return fields

    def over(self, model: Decoder, labels: Sequence[str]) -> Decoder:
        """Return a decoder in which those `labels` that have no rule here get the `model`'s."""
        if "default" in self.model_fields_set:
            return self
        pairs = match_labels(labels, list(self.labels))
        rules = dict(zip(labels, model.rules(labels), strict=True))
        rules |= {label: self.labels[other] for label, other in pairs.items()}
        return Decoder(default=model.default, labels=rules)

    def rules(self, labels: Sequence[str]) -> list[Rule]:
        """Return the rule for each of `labels`, whose letter case does not matter."""
        pairs = match_labels(labels, list(self.labels))
        return [self.labels[pairs[label]] if label in pairs else self.default for label in labels]

    def with_threshold(self, threshold: float | None) -> Decoder:
        """Return the decoder with one threshold for all labels, or unchanged for None."""
        if threshold is None:
            return self
        return Decoder(
            default=self.default.with_threshold(threshold),
            labels={label: rule.with_threshold(threshold) for label, rule in self.labels.items()},
        )

    def decode(self, scores: Scores | Mapping[str, Scores]) -> Events:
        """Return the events of each recording in a mapping, or of one that is named "audio"."""
        named = {"audio": scores} if isinstance(scores, Scores) else scores
        return Events.concatenate([self.decode_stream([named[name]], name) for name in named])

    def decode_stream(self, parts: Iterable[Scores], recording: str) -> Events:
        """Return the events of one recording whose scores arrive as consecutive `parts`."""
        parts = iter(parts)
        first = next(parts)
        rules = self.rules(first.labels)
        stream, closed = StreamDecoder(rules), []
        for edges, values, final in _blocks(first, parts):
            closed += stream.push(edges, values, final)
        events = stream.gaps_merged(closed)
        events = events.take(stream.is_long_enough(events))
        events = events.take(np.lexsort((events.class_index, events.offset, events.onset)))
        return Events(
            np.full(len(events.onset), recording, object),
            events.onset / SECOND,
            events.offset / SECOND,
            np.array(first.labels, object)[events.class_index],
            {"confidence": events.confidence.round(6)},
            {recording: int(edges[-1]) / SECOND},
            first.labels,
            threshold=min((rule.least_confidence for rule in rules), default=None),
        )

    def process(self, scores: Scores) -> Scores:
        """Return the scores after filtering and before any threshold, as DCASE asks for them.

        A box has its confidence throughout, and outside boxes the score is -inf.
        """
        edges = microseconds(scores.edges)
        rows = scores.values.T[:, None].astype(np.float64, order="C")
        filtered = [
            _filtered(rule, edges, row)
            for rule, row in zip(self.rules(scores.labels), rows, strict=True)
        ]
        all_edges = np.unique(np.concatenate([times for times, _ in filtered]))
        columns = [
            values[np.searchsorted(times, all_edges[:-1], "right") - 1]
            for times, values in filtered
        ]
        return Scores(np.column_stack(columns), scores.labels, edges=all_edges / SECOND)


# For a model of which nothing tells how long its events are.
UNTUNED = Decoder(default=Rule(method="hysteresis", length=0.2))


def _filtered(rule: Rule, edges: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Filter one class's scores. Boxes have edges of their own, so edges are returned too."""
    if rule.method != "boxes":
        _, medians = MedianFilter(rule.filter_length, rule.ends).push(edges, row, final=True)
        return edges, medians[0]
    boxes = bridged(Candidates(rule.filter_length).push(edges, row, final=True), *rule.limits)
    return np.append(boxes.onset, edges[-1]), np.where(boxes.active, boxes.confidence, -np.inf)


def _blocks(first: Scores, rest: Iterable[Scores]) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Regroup scores into blocks of `BLOCK_VALUES`, as the arguments of `StreamDecoder.push`."""
    frames = max(1, BLOCK_VALUES // max(1, len(first.labels)))
    edges, values = microseconds(first.edges), first.values.T
    parts = iter(rest)
    while True:
        while values.shape[1] > frames:
            yield edges[: frames + 1], values[:, :frames], False
            edges, values = edges[frames:], values[:, frames:]
        if (part := next(parts, None)) is None:
            yield edges, values, True
            return
        edges = np.concatenate([edges, microseconds(part.edges[1:])])
        values = np.concatenate([values, part.values.T], axis=1)


def decoder_for_scores(given: Decoder | PathLike | None, scores: Any) -> Decoder:
    """Load the decoder for stored scores. Labels that it leaves out keep their model's rules."""
    if given is None:
        return Decoder()
    decoder = given if isinstance(given, Decoder) else Decoder.load(Path(given))
    if not isinstance(scores, str | os.PathLike) or not (note := note_on_scores(Path(scores))):
        return decoder
    model = Decoder.parse(json.loads(note), scores)
    return decoder.over(model, next(iter(open_scores(scores).values())).labels)


# Decoding a stream of blocks.


class StreamDecoder:
    """Decodes one recording by a rule for each class. Classes that filter alike share the work."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.max_gap = microseconds([rule.max_gap for rule in rules])
        self._min_length = microseconds([rule.min_length for rule in rules])
        opens = np.array([rule.threshold for rule in rules])
        release = np.array([rule.release if rule.method == "hysteresis" else 1 for rule in rules])
        holds = np.minimum(opens, opens * release)
        alike = defaultdict(list)
        for index, rule in enumerate(rules):
            limits = rule.limits if rule.method == "boxes" else None
            alike[rule.filter_length, rule.ends, limits].append(index)
        self._groups: list[tuple[np.ndarray, BoxDecoder | FrameDecoder]] = []
        for (length, ends, limits), indices in alike.items():
            classes = np.array(indices)
            if limits:
                self._groups.append((classes, BoxDecoder(length, *limits, opens[classes])))
            else:
                decoder = FrameDecoder(length, ends, opens[classes], holds[classes])
                self._groups.append((classes, decoder))

    def push(self, edges: np.ndarray, values: np.ndarray, final: bool) -> list[Segments]:
        """Take scores as classes by frames. Return the events that closed, with gaps unmerged."""
        closed = []
        for classes, decoder in self._groups:
            events = decoder.push(edges, values[classes].astype(np.float64, order="C"), final)
            closed.append(events._replace(class_index=classes[events.class_index]))
        return closed

    def open_events(self) -> Segments:
        found = []
        for classes, decoder in self._groups:
            events = decoder.open_events()
            found.append(events._replace(class_index=classes[events.class_index]))
        return in_order(found)

    def settled(self) -> np.ndarray:
        """Return, for each class, the time before which no new event can begin."""
        settled = np.zeros(len(self.max_gap), np.int64)
        for classes, decoder in self._groups:
            indices, times = decoder.settled()
            settled[classes[indices]] = times
        return settled

    def gaps_merged(self, parts: Sequence[Segments]) -> Segments:
        """Merge events that are at most `max_gap` apart, keeping the best part's confidence."""
        events = in_order(parts)
        begins = changes(events.class_index)
        begins[1:] |= events.onset[1:] - events.offset[:-1] > self.max_gap[events.class_index[1:]]
        if begins.all():
            return events
        events = events._replace(extreme=events.confidence).joined(begins)
        return events._replace(area=events.extreme * (events.offset - events.onset))

    def is_long_enough(self, events: Segments) -> np.ndarray:
        return events.offset - events.onset >= self._min_length[events.class_index]


# Live decoding, in which events are reported as they open and close.


class Change(NamedTuple):
    """The opening or the closing of an event, as `listen` prints it."""

    event: Literal["open", "close"]
    label: str
    onset: float
    offset: float | None
    confidence: float  # On opening, of what has been heard so far.


class Tracker:
    """Reports events from live scores. Those that it closes are those that `decode` would give.

    An event opens when it has lasted its rule's `min_length`. A box opens only once it is whole.
    """

    def __init__(self, decoder: Decoder, labels: Sequence[str]) -> None:
        self._labels = labels
        self._stream = StreamDecoder(decoder.rules(labels))
        self._held = NO_SEGMENTS  # These have ended, but a later event may yet be merged with them.
        self._opened: set[tuple[int, int]] = set()  # The class and onset of each open event.
        self._end: np.ndarray | None = None
        self._told_until = np.zeros(len(labels))

    def push(self, scores: Scores) -> list[Change]:
        edges = microseconds(scores.edges)
        self._end = edges[-1:]
        return self._changes(edges, scores.values.T, final=False)

    def finish(self) -> list[Change]:
        """Close the events that are still open."""
        if self._end is None:
            return []
        return self._changes(self._end, np.zeros((len(self._labels), 0)), final=True)

    def told_until(self, label: str) -> float:
        """Every event of the label that begins before this time has been reported as open."""
        return float(self._told_until[self._labels.index(label)]) / SECOND

    def _changes(self, edges: np.ndarray, values: np.ndarray, final: bool) -> list[Change]:
        stream = self._stream
        events = ended = stream.gaps_merged([self._held, *stream.push(edges, values, final)])
        may_grow = np.zeros(len(events.onset), bool)
        self._told_until = np.full(len(self._labels), np.inf)
        if not final:
            ongoing = stream.open_events()
            events = stream.gaps_merged([ended, ongoing])
            max_gap = stream.max_gap[events.class_index]
            settled = stream.settled()
            gap = settled[events.class_index] - events.offset
            may_merge = (max_gap > 0) & (gap <= max_gap)
            is_ongoing = np.isin(events.class_index, ongoing.class_index)
            may_grow = events.among_last(1) & (is_ongoing | may_merge)
            np.minimum.at(settled, events.class_index[may_grow], events.onset[may_grow])
            self._told_until = settled
        growing = set(_keys(events.take(may_grow)))
        self._held = ended.take(np.array([key in growing for key in _keys(ended)], bool))

        events = events.take(stream.is_long_enough(events))
        events = events.take(np.argsort(events.onset, kind="stable"))
        found = []
        for key, offset, confidence in zip(
            _keys(events), events.offset.tolist(), events.confidence.round(6).tolist(), strict=True
        ):
            class_index, onset = key
            change = Change("open", self._labels[class_index], onset / SECOND, None, confidence)
            if key not in self._opened:
                self._opened.add(key)
                found.append(change)
            if key not in growing:
                self._opened.remove(key)
                found.append(change._replace(event="close", offset=offset / SECOND))
        return found


def _keys(events: Segments) -> list[tuple[int, int]]:
    """An event is known by its class and onset, which stay the same while it grows."""
    return list(zip(events.class_index.tolist(), events.onset.tolist(), strict=True))
