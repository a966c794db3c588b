"""Fixed-length segments: the highest score, and the truth, of each class in each."""

import numpy as np

from earmark.errors import EarmarkError
from earmark.metrics.compiled import compiled
from earmark.metrics.reference import Reference, Spans, ranges

MOST_CELLS = 200_000_000


class Grid:
    """The segments of some recordings, end to end. The last of a recording may be short."""

    def __init__(self, reference: Reference, units: np.ndarray, length: int) -> None:
        self.units, self.length = units, length
        self._reference = reference
        counts = -(-reference.extents[units] // length)
        if counts.max(initial=0) * len(reference.labels) > MOST_CELLS:
            raise EarmarkError(
                f"{reference.recordings[units[counts.argmax()]]!r} has {counts.max()} segments, "
                f"over the limit of {MOST_CELLS:,} segments times classes. Check that times are "
                "in seconds, or use longer segments."
            )
        self.first = np.append(0, np.cumsum(counts))
        self.unit_of_row = np.repeat(units, counts)

    def paint(self, events: Spans) -> np.ndarray:
        """The highest level of the events that reach into each segment, or -inf."""
        classes = len(self._reference.labels)
        unit, column = np.divmod(events.lane, classes)
        at = np.searchsorted(self.units, unit)
        begin = self.first[at] + events.onset // self.length
        end = np.minimum(self.first[at] - (-events.offset // self.length), self.first[at + 1])
        event, row = ranges(begin, end)
        peaks = np.full(self.first[-1] * classes, -np.inf)
        np.maximum.at(peaks, row * classes + column[event], events.level[event])
        return peaks.reshape(-1, classes)

    def truth(self) -> np.ndarray:
        return self.paint(self._reference.within(self._reference.events, self.units)) > -np.inf


@compiled
def frame_peaks(
    values: np.ndarray, first: np.ndarray, times: np.ndarray, first_segment: np.ndarray, length: int
) -> np.ndarray:
    """The highest score of the frames that reach into each segment, or -inf."""
    peaks = np.full((first_segment[-1], values.shape[1]), -np.inf)
    for r in range(len(first) - 1):
        base = first_segment[r]
        for frame in range(first[r], first[r + 1]):
            begin = base + times[frame + r] // length
            end = min(base + (times[frame + r + 1] - 1) // length + 1, first_segment[r + 1])
            for row in range(begin, end):
                for column in range(values.shape[1]):
                    peaks[row, column] = max(peaks[row, column], values[frame, column])
    return peaks
