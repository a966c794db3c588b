"""Raven's selection table. `event_table` reads it."""

import csv
from typing import TextIO

from earmark.events import Events
from earmark.formats.event_table import format_value
from earmark.times import format_seconds

# Raven needs a box. For an event without a band, this one is the range of speech and most birds.
_DEFAULTS = {"channel": "1", "low_hz": "0", "high_hz": "8000"}
_HEADER = [
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)", "Begin File", "File Offset (s)", "Annotation"),
]


def write(events: Events, file: TextIO) -> None:
    """With several recordings, Begin Time runs on from each to the next, as in a Raven sequence."""
    others = [name for name in list(events.columns)[4:] if name not in _DEFAULTS]
    writer = csv.writer(file, delimiter="\t", lineterminator="\n")
    writer.writerow(_HEADER + ["Confidence" if n == "confidence" else n for n in others])
    selection, start = 0, 0.0
    for recording, rows in events.rows_by_recording().items():
        for row in rows:
            selection += 1
            cells = {name: format_value(column[row]) for name, column in events.extra.items()}
            channel, low, high = (cells.get(name) or usual for name, usual in _DEFAULTS.items())
            onset, offset = events.onset[row], events.offset[row]
            times = format_seconds(start + onset), format_seconds(start + offset)
            writer.writerow(
                [
                    *(selection, "Spectrogram 1", channel, *times, low, high),
                    *(recording, format_seconds(onset), events.label[row]),
                    *(cells[name] for name in others),
                ]
            )
        start += events.durations[recording] or events.offset[rows].max(initial=0)
