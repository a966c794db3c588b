"""Operations on the time spans of events: merging overlaps, and making soft labels hard."""

from dataclasses import replace

import numpy as np

from earmark.events import Events
from earmark.times import microseconds

LARGE_OVERRUN = 1.0  # Seconds. An event that runs further past its recording is a mistake.


def union(lane: np.ndarray, onset: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that open and that close each run of overlapping or touching spans in a lane."""
    opens, closes = np.lexsort((onset, lane)), np.lexsort((offset, lane))
    # If the next span opens after as many have closed as have opened, none is left open.
    first = np.ones(len(lane), bool)
    first[1:] = (lane[opens[1:]] != lane[opens[:-1]]) | (onset[opens[1:]] > offset[closes[:-1]])
    return opens[first], closes[np.roll(first, -1)]


def merged(events: Events, *, by_annotator: bool = False) -> Events:
    """One event for each run of a label's events that overlap or touch in a recording.

    It keeps the further columns of the run's first event. Weak labels stay, once each.
    """
    who = events.extra.get("annotator") if by_annotator else None
    weak = np.isnan(events.onset)
    keys = zip(events.recording, events.label, weak, weak if who is None else who, strict=True)
    ids: dict[tuple, int] = {}
    lane = np.array([ids.setdefault(key, len(ids)) for key in keys], np.int64)
    onset, offset = (microseconds(np.nan_to_num(t)) for t in (events.onset, events.offset))
    opens, closes = union(lane, onset, offset)
    order = np.argsort(opens)
    return replace(events.select(opens[order]), offset=events.offset[closes[order]])


def hardened(events: Events, threshold: float = 0.5) -> Events:
    """Keep what has a confidence over `threshold`, or none, and join what then touches."""
    if events.confidence is None:
        return events
    kept = merged(events.select(~(events.confidence <= threshold)), by_annotator=True)
    return replace(kept, extra={k: column for k, column in kept.extra.items() if k != "confidence"})
