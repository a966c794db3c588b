"""One pass over a system's output gathers what all the metrics need."""

from collections.abc import Collection, Iterable

import numpy as np

from earmark.metrics.batches import Batch
from earmark.metrics.catalogue import Definition
from earmark.metrics.criteria import Counts, Criterion, Segments
from earmark.metrics.figures import Figures, best_f1, from_counts, partial_auc
from earmark.metrics.pruning import Pruning
from earmark.metrics.reference import Reference
from earmark.metrics.resampling import Weights
from earmark.metrics.tally import Tally


class Scorecard:
    """Counts at `threshold`, and tallies over all thresholds, for each criterion in use.

    `pruning` serves the criteria that only PSDS uses. It must know all the weights used later.
    """

    def __init__(
        self,
        reference: Reference,
        batches: Iterable[Batch],
        definitions: Collection[Definition],
        threshold: float = -np.inf,
        pruning: Pruning | None = None,
    ) -> None:
        self.reference = reference
        self.tallies: dict[Criterion, Tally] = {}
        counted: dict[Criterion, list[Counts]] = {}
        for definition in definitions:
            criterion = definition.criterion
            if definition.at_one_threshold:
                counted[criterion] = []
            else:
                self.tallies[criterion] = Tally(len(reference.labels))
        whole = {d.criterion for d in definitions if not (d.psds or d.at_one_threshold)}
        for batch in batches:
            pruned = pruning.apply(batch) if pruning else batch
            for swept, tally in self.tallies.items():
                for changes in swept.changes(batch if swept in whole else pruned, reference):
                    tally.add(changes)
                    if batch.until > -np.inf:
                        level = np.full(len(changes.lane), batch.until)
                        tally.add(changes._replace(level=level, amount=-changes.amount))
            del pruned
            if counted:
                found = batch.detections(threshold)
                for criterion, parts in counted.items():
                    parts.append(criterion.counts(found, batch.units, reference))
        self._counts = {
            criterion: Counts(*map(np.concatenate, zip(*parts, strict=True)))
            for criterion, parts in counted.items()
        }

    def figures(self, definition: Definition, weights: Weights) -> Figures:
        criterion, measure = definition.criterion, definition.measure
        if definition.at_one_threshold:
            return from_counts(self._counts[criterion], weights, measure, definition.macro)
        tally = self.tallies[criterion]
        if definition.psds:
            return definition.psds.figures(tally, self.reference, weights)
        positives = criterion.positives(self.reference)
        if isinstance(criterion, Segments) and definition.max_fpr:
            segments = -(-self.reference.extents // criterion.length)
            return partial_auc(tally, positives, segments, weights, definition.max_fpr)
        return best_f1(tally, positives, weights)
