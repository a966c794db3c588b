"""Trying many rules on one set of scores, with the decoders' own steps over all lanes at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from earmark.cores import in_threads
from earmark.decoding.boxes import Candidates, bridged
from earmark.decoding.decoder import BLOCK_VALUES, Rule
from earmark.decoding.frames import MedianFilter
from earmark.decoding.pieces import Pieces
from earmark.errors import EarmarkError
from earmark.metrics.batches import Batch, FrameBatch, event_batches
from earmark.metrics.estimates import FrameEstimate
from earmark.metrics.reference import Reference, Spans

KEPT_VALUES = 1 << 28  # Boxes are remembered for this many scores, summed over the rules.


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
        # Rules of one length share their candidates, and chosen rules are asked for again.
        kept = KEPT_VALUES // sum(block.values.size for block in self._blocks)
        self._cut: tuple[int, list[Pieces]] = -1, []
        self._boxes = lru_cache(kept)(self._find_boxes)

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
        """What the rule gives before its threshold. `keep` is a mask of the lanes to filter."""
        if rule.method == "boxes":
            yield from event_batches(self._boxes(rule), self.reference, self.segment)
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
        parts = []
        for index in np.unique(choice):
            rule, keep = rules[index], (choice == index).ravel()
            if rule.method == "boxes":
                boxes = self._boxes(rule)
                parts.append(boxes.take(np.flatnonzero(keep[boxes.lane])))
            else:
                yield from self.output(rule, keep)
        if parts:
            yield from event_batches(Spans.joined(parts), self.reference, self.segment)

    def candidates(self, length: int) -> list[Pieces]:
        """Each block's candidates. Those of the last length asked for are remembered."""
        if self._cut[0] != length:
            cut = in_threads(
                lambda b: Candidates(length).push(b.edges, b.values, True), self._blocks
            )
            self._cut = length, list(cut)
        return self._cut[1]

    def _find_boxes(self, rule: Rule) -> Spans:
        parts = []
        for block, candidates in zip(
            self._blocks, self.candidates(rule.filter_length), strict=True
        ):
            boxes = bridged(candidates, *rule.limits)
            boxes = boxes.take(boxes.on)
            parts.append(
                Spans(block.lanes[boxes.lane], boxes.onset, boxes.offset, boxes.confidence)
            )
        return Spans.joined(parts)


def _blocks(estimate: FrameEstimate, class_count: int) -> Iterator[_Block]:
    alike = defaultdict(list)
    for batch in estimate.batches():
        for r, (begin, end) in enumerate(zip(batch.first[:-1], batch.first[1:], strict=True)):
            edges = batch.times[begin + r : end + r + 1]
            if begin < end:
                alike[edges.tobytes()].append((batch.units[r], batch.values[begin:end].T))
    for key, members in alike.items():
        edges = np.frombuffer(key, np.int64)
        lanes = max(1, BLOCK_VALUES // 2 // len(edges))
        step = max(1, lanes // class_count)
        for first in range(0, len(members), step):
            units = np.array([unit for unit, _ in members[first : first + step]])
            for classes in np.array_split(np.arange(class_count), -(-class_count // lanes)):
                values = np.concatenate([own[classes] for _, own in members[first : first + step]])
                yield _Block(
                    units, classes, (units[:, None] * class_count + classes).ravel(), edges, values
                )
