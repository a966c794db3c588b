"""The rule that says when an isolated sound is active, and so labels a synthetic scene."""

import numpy as np

FRAME_SECONDS = 0.02
RANGE_DB = 25.0
# DESED's annotation rules.
SHORTEST_GAP = 0.15
SHORTEST_EVENT = 0.25

type Span = tuple[float, float]


def loud_spans(samples: np.ndarray, sample_rate: int) -> tuple[list[Span], float]:
    """The runs of frames within `RANGE_DB` of the loudest, in seconds, and their RMS."""
    size = round(FRAME_SECONDS * sample_rate)
    frames = np.pad(samples, (0, -len(samples) % size)).reshape(-1, size)
    power = np.einsum("ij,ij->i", frames, frames) / size
    loud = power > power.max() * 10 ** (-RANGE_DB / 10)
    if not loud.any():
        return [], 0.0
    edges = np.flatnonzero(np.diff(loud, prepend=False, append=False)) * size
    runs = np.minimum(edges, len(samples)).reshape(-1, 2)
    level = np.sqrt(power[loud].sum() * size / np.diff(runs).sum())
    return [(onset, offset) for onset, offset in (runs / sample_rate).tolist()], float(level)


def as_events(spans: list[Span]) -> list[Span]:
    """Close the short gaps between one label's spans, and lengthen the short events."""
    return _closed([(on, max(off, on + SHORTEST_EVENT)) for on, off in _closed(spans)])


def _closed(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for onset, offset in sorted(spans):
        if merged and onset - merged[-1][1] < SHORTEST_GAP:
            merged[-1] = (merged[-1][0], max(merged[-1][1], offset))
        else:
            merged.append((onset, offset))
    return merged
