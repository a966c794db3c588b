"""Agreement between annotators, and their quality scores, as RealDESED defines them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations
from statistics import fmean

import numpy as np

from earmark.annotators.panels import Opinion, Panel
from earmark.spans import covered, joined, length

FRAME = 40_000  # Microseconds. Dice counts the frames whose centres lie in an event.
SHRINKAGE = 5  # An annotator with this many recordings is scored half by them, half by the mean.


def dice(first: Opinion, second: Opinion) -> float:
    """The mean over the classes that either used."""
    values = []
    for label in first.keys() | second.keys():
        none = np.zeros((0, 2), int)
        a, b = (joined(-((FRAME // 2 - o.get(label, none)) // FRAME)) for o in (first, second))
        if total := length(a) + length(b):
            values.append(2 * covered(a, b).sum() / total)
    return fmean(values) if values else 1.0


def quality(panels: Mapping[str, Panel]) -> dict[str, float]:
    """Each annotator's Dice with their partners on unreviewed rows, shrunk towards the mean."""
    by_recording = defaultdict(list)
    for panel in panels.values():
        with_partners = defaultdict(list)
        for (one, first), (other, second) in combinations(panel.unreviewed.items(), 2):
            value = dice(first, second)
            with_partners[one].append(value)
            with_partners[other].append(value)
        for annotator, values in with_partners.items():
            by_recording[annotator].append(fmean(values))
    mean = fmean(map(fmean, by_recording.values())) if by_recording else 1.0
    scores = {
        annotator: (sum(values) + SHRINKAGE * mean) / (len(values) + SHRINKAGE)
        for annotator, values in by_recording.items()
    }
    usual = fmean(scores.values()) if scores else 1.0
    everyone = sorted({name for panel in panels.values() for name in panel.unreviewed})
    return {annotator: scores.get(annotator, usual) for annotator in everyone}


def agreement(recordings: Iterable[Mapping[str, Opinion]]) -> dict[str, float]:
    """Means over pairs of annotators, and for the temporal figures, the classes both used."""
    values = defaultdict(list)
    for opinions in recordings:
        for first, second in combinations(opinions.values(), 2):
            both = first.keys() & second.keys()
            values["class_jaccard"].append(len(both) / len(first.keys() | second.keys()))
            values["dice"].append(dice(first, second))
            for label in both:
                a, b = (own[label][own[label][:, 0] >= 0] for own in (first, second))
                if shorter := min(length(a), length(b)):
                    shared = covered(a, b).sum()
                    values["temporal_iou"].append(shared / (length(a) + length(b) - shared))
                    values["overlap_over_shorter"].append(shared / shorter)
    return {name: fmean(own) for name, own in values.items()}
