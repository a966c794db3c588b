"""Trying many rules on one set of scores, with the decoders' own steps over all lanes at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from earmark.decoding.boxes import Candidates, bridged
from earmark.decoding.decoder import BLOCK_VALUES, Rule
from earmark.decoding.frames import MedianFilter
from earmark.decoding.pieces import Pieces, in_order
from earmark.errors import EarmarkError
from earmark.metrics.batches import Batch, FrameBatch, event_batches
from earmark.metrics.estimates import FrameEstimate
from earmark.metrics.reference import Reference, Spans

KEPT_PIECES = 1 << 23  # Candidates up to this many are kept for rules of the same length.


class _Block(NamedTuple):
    """Recordings that have the same frames. `values` has a row for each of their `lanes`."""

    units: np.ndarray
    classes: np.ndarray
    lanes: np.ndarray
    edges: np.ndarray
    values: np.ndarray


class Trials:
    def __init__(self, estimate: FrameEstimate, reference: Reference, segment: int) -> None:
        self.reference, self.segment = reference, segment
        self._blocks = list(_blocks(estimate, len(reference.labels)))
        if not self._blocks:
            raise EarmarkError("The score files hold no frames.")
        self._candidates: dict[int, Pieces] = {}

    @property
    def frame(self) -> float:
        """The usual length of a frame, in microseconds."""
        return float(np.median([np.median(np.diff(block.edges)) for block in self._blocks]))

    @property
    def are_probabilities(self) -> bool:
        return all(
            (((b.values >= 0) & (b.values <= 1)) | np.isneginf(b.values)).all()
            for b in self._blocks
        )

    def output(self, rule: Rule, keep: np.ndarray | None = None) -> Iterator[Batch]:
        """What the rule gives before its threshold, in the lanes that the mask `keep` marks."""
        if rule.method == "boxes":
            pieces = self._cut(rule.filter_length)
            pieces = bridged(
                pieces if keep is None else pieces.take(keep[pieces.lane]), *rule.limits
            )
            rows = np.flatnonzero(pieces.on)
            boxes = Spans(pieces.lane, pieces.onset, pieces.offset, pieces.confidence).take(rows)
            yield from event_batches(boxes, self.reference, self.segment)
            return
        for units, classes, lanes, edges, values in self._blocks:
            rows = np.arange(len(lanes)) if keep is None else np.flatnonzero(keep[lanes])
            if not len(rows):
                continue
            filtered = np.full(values.shape, -np.inf)
            filtered[rows] = MedianFilter(rule.filter_length).push(edges, values[rows], True)[1]
            frames = filtered.reshape(len(units), len(classes), -1).transpose(0, 2, 1)
            yield FrameBatch(
                units,
                classes,
                len(self.reference.labels),
                np.ascontiguousarray(frames.reshape(-1, len(classes))),
                np.arange(len(units) + 1) * values.shape[1],
                np.tile(edges, len(units)),
            )

    def mixed(self, rules: Sequence[Rule], choice: np.ndarray) -> Iterator[Batch]:
        """The output where each lane follows the rule that `choice` gives the index of."""
        for index in np.unique(choice):
            yield from self.output(rules[index], (choice == index).ravel())

    def _cut(self, length: int) -> Pieces:
        if length in self._candidates:
            return self._candidates[length]
        parts = []
        for block in self._blocks:
            pieces = Candidates(length).push(block.edges, block.values, True)
            parts.append(pieces._replace(lane=block.lanes[pieces.lane]))
        if sum(len(kept.lane) for kept in list(self._candidates.values())) > KEPT_PIECES:
            self._candidates = {}
        self._candidates[length] = pieces = in_order(parts)
        return pieces


def _blocks(estimate: FrameEstimate, class_count: int) -> Iterator[_Block]:
    alike = defaultdict(list)
    for batch in estimate.batches():
        for r, (begin, end) in enumerate(zip(batch.first[:-1], batch.first[1:], strict=True)):
            edges = batch.times[begin + r : end + r + 1]
            if begin < end:
                alike[edges.tobytes()].append((batch.units[r], batch.values[begin:end].T))
    for key, members in alike.items():
        edges = np.frombuffer(key, np.int64)
        lanes = max(1, BLOCK_VALUES // 4 // len(edges))
        step = max(1, lanes // class_count)
        for first in range(0, len(members), step):
            units = np.array([unit for unit, _ in members[first : first + step]])
            for classes in np.array_split(np.arange(class_count), -(-class_count // lanes)):
                values = np.concatenate([own[classes] for _, own in members[first : first + step]])
                yield _Block(
                    units, classes, (units[:, None] * class_count + classes).ravel(), edges, values
                )
