"""Events as they open and close, from scores that arrive as they are heard."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from earmark.decoding.decoder import Decoder, LaneDecoder, gaps_merged
from earmark.decoding.pieces import NO_PIECES, Pieces, in_order
from earmark.scores import Scores
from earmark.times import SECOND, microseconds


class Change(NamedTuple):
    event: Literal["open", "close"]
    label: str
    onset: float
    offset: float | None
    confidence: float  # On opening, of what has been heard so far.


class Tracker:
    """The events that it closes are those that the decoder gives for the whole recording.

    One opens when it has lasted its rule's least length. An event box opens only once it is whole.
    """

    def __init__(self, decoder: Decoder, labels: Sequence[str]) -> None:
        self._labels, rules = labels, decoder.rules(labels)
        self._lanes = LaneDecoder(rules)
        self._max_gap = microseconds([rule.max_gap for rule in rules])
        self._min_length = microseconds([rule.min_length for rule in rules])
        self._held = NO_PIECES  # Ended, but a later one may yet be merged with them.
        self._opened: set[tuple[int, int]] = set()
        self._end: np.ndarray | None = None

    def push(self, scores: Scores) -> list[Change]:
        edges = microseconds(scores.edges)
        self._end = edges[-1:]
        return list(self._changes(self._lanes.run(edges, scores.values.T, False), False))

    def finish(self) -> list[Change]:
        if self._end is None:
            return []
        nothing = np.zeros((len(self._labels), 0))
        return list(self._changes(self._lanes.run(self._end, nothing, True), True))

    def _changes(self, ended: list[Pieces], final: bool) -> Iterator[Change]:
        held = gaps_merged(in_order([self._held, *ended]), self._max_gap)
        ongoing, settled = self._lanes.state()
        seen = held if final else gaps_merged(in_order([held, ongoing]), self._max_gap)
        last = seen.among_last(1)
        is_on = last & np.isin(seen.lane, ongoing.lane)
        gap = self._max_gap[seen.lane]
        may_merge = last & (gap > 0) & (settled[seen.lane] - seen.offset <= gap)
        closed = ~(is_on | may_merge) | final
        waiting = {(lane, onset) for lane, onset in zip(*seen.take(~closed)[:2], strict=True)}
        self._held = held.take(
            np.array([key in waiting for key in zip(*held[:2], strict=True)], bool)
        )

        long_enough = seen.offset - seen.onset >= self._min_length[seen.lane]
        for row in sorted(np.flatnonzero(long_enough), key=lambda row: seen.onset[row]):
            key = int(seen.lane[row]), int(seen.onset[row])
            confidence = float(seen.confidence[row].round(6))
            change = Change("open", self._labels[key[0]], key[1] / SECOND, None, confidence)
            if key not in self._opened:
                self._opened.add(key)
                yield change
            if closed[row]:
                self._opened.remove(key)
                yield change._replace(event="close", offset=int(seen.offset[row]) / SECOND)
