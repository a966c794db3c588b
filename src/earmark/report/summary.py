"""How often and how long each label sounded, by the clock."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime, time, timedelta, tzinfo
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from earmark.audio import stated_duration
from earmark.errors import EarmarkError
from earmark.metrics.inputs import as_events
from earmark.names import find_recordings, pick_labels, refuse_twins
from earmark.report.pairing import by_audio_names
from earmark.report.starts import place
from earmark.spans import covered, joined, union
from earmark.times import SECOND, microseconds

type Period = Literal["hour", "day", "night"]


class Row(NamedTuple):
    period: str  # Its start, in ISO 8601.
    label: str
    events: int  # Those that begin in it, like bouts.
    active_minutes: float
    bouts: int
    recorded_minutes: float | None  # If the recordings' lengths are known.


def summarise(
    events: Any,
    *,
    per: Period | None = None,
    bout_gap: float = 60.0,
    audio: str | os.PathLike[str] | None = None,
    start: str | datetime | None = None,
    timezone: str | None = None,
    recorder_timezone: str | None = None,
    labels: str | Sequence[str] | None = None,
) -> list[Row]:
    """A row for each label in each period that was recorded. A night runs from noon to noon.

    A bout is a run of events no more than `bout_gap` seconds apart, across files too. Time in
    which several recordings overlap counts once.
    """
    if per not in (None, "hour", "day", "night") or not 0 <= bout_gap <= 1e8:
        raise EarmarkError("Give hour, day or night, and a bout gap of 0 seconds or more.")
    table, files = as_events(events), {}
    refuse_twins(table.label, "The table of events")
    lengths = dict(table.durations)
    if audio is not None:
        files = find_recordings([Path(audio)])
        table = by_audio_names(table, files, "events")
        files = {name: files[name] for name in table.durations}
        lengths = {
            name: own or stated_duration(files[name]) for name, own in table.durations.items()
        }
    if np.isnan(table.onset).any() or not lengths:
        raise EarmarkError("A summary needs recordings, and events with onsets and offsets.")
    starts, zone = place(lengths, files, start, timezone, recorder_timezone)
    began = microseconds([starts[name] for name in table.recording])
    onset, offset = began + microseconds(table.onset), began + microseconds(table.offset)

    # A recording of unknown length lasts at least until its last event.
    first = microseconds(list(starts.values()))
    known = microseconds([lengths[name] or 0 for name in starts])
    heard = np.concatenate([first, began]), np.concatenate([first + known.clip(1), offset])
    per = per or ("hour" if heard[1].max() - first.min() <= 48 * 3600 * SECOND else "day")
    moments = _periods(first.min() / SECOND, heard[1].max() / SECOND, per, zone or UTC)
    edges = microseconds([moment.timestamp() for moment in moments])
    recorded = _minutes(*heard, edges)
    shown = np.flatnonzero((recorded > 0) | (_counts(onset, edges) > 0))
    names = sorted(set(table.label)) if labels is None else pick_labels(labels, table.labels)

    columns = {}
    for label in names:
        own = table.label == label
        bouts, _ = union(np.zeros(own.sum()), onset[own], offset[own] + round(bout_gap * SECOND))
        active = _minutes(onset[own], offset[own], edges)
        columns[label] = (
            _counts(onset[own], edges)[shown],
            active[shown],
            _counts(onset[own][bouts], edges)[shown],
        )
    return [
        Row(
            moments[index].replace(tzinfo=zone).isoformat(timespec="minutes"),
            label,
            int(counts[row]),
            round(float(active[row]), 4),
            int(bouts[row]),
            round(float(recorded[index]), 4) if known.all() else None,
        )
        for row, index in enumerate(shown)
        for label, (counts, active, bouts) in columns.items()
    ]


def _periods(first: float, last: float, per: Period, zone: tzinfo) -> list[datetime]:
    """Their starts, and the end of the last. A day has 23 or 25 hours when the clocks change."""
    moment = datetime.fromtimestamp(first, zone)
    if per == "hour":
        begin = moment.replace(minute=0, second=0, microsecond=0).timestamp()
        return [datetime.fromtimestamp(t, zone) for t in np.arange(begin, last + 3601, 3600)]
    days = range(-1, int((last - first) // 86400) + 3)
    at = time(12 if per == "night" else 0)
    return [datetime.combine(moment.date() + timedelta(day), at, zone) for day in days]


def _counts(times: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.diff(np.searchsorted(np.sort(times), edges))


def _minutes(onset: np.ndarray, offset: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How much of each period the spans cover."""
    periods = np.column_stack([edges[:-1], edges[1:]])
    return covered(periods, joined(np.column_stack([onset, offset]))) / (60 * SECOND)
