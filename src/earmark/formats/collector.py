"""Gathers the rows that a reader finds into Events, and its problems by file and row."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from earmark.errors import EarmarkError
from earmark.events import Events
from earmark.times import LONGEST_SECONDS

NUMERIC_COLUMNS = ("confidence", "low_hz", "high_hz")


@dataclass
class Collector:
    source: str  # The file, for messages.
    name: str  # The recording, where the file does not name one.
    label_column: str | None = None
    problems: list[str] | None = None  # If given, bad rows are listed here and skipped.
    labels: tuple[str, ...] = ()
    durations: dict[str, float | None] = field(default_factory=dict)
    reviewed: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    _rows: list[tuple[str, float, float, str, str]] = field(default_factory=list)
    _extra: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))

    def complain(self, place: str, message: str) -> None:
        message = f"{self.source}, {place}: {message}"
        if self.problems is None:
            raise EarmarkError(message)
        self.problems.append(message)

    def cover(self, place: str, recording: str, seconds: float | None = None) -> None:
        known = self.durations.setdefault(recording, None)
        if seconds is None or math.isnan(seconds):
            return
        if not 0 < seconds <= LONGEST_SECONDS:
            self.complain(place, f"{recording!r} lasts {seconds:g} s. Give its length in seconds.")
        elif known is not None and abs(known - seconds) > 0.01:
            self.complain(place, f"{recording!r} lasts {seconds:g} s here but {known:g} s above.")
        else:
            self.durations[recording] = seconds

    def add(
        self,
        place: str,
        recording: str,
        onset: float,
        offset: float,
        label: str,
        extra: dict[str, Any] | None = None,
    ) -> None:
        """One event, or with NaN for both times, a weak label."""
        self.durations.setdefault(recording, None)
        if math.isnan(onset) != math.isnan(offset):
            self.complain(place, "only one of onset and offset is given. Give both, or neither.")
        elif onset < 0 or offset > LONGEST_SECONDS:
            self.complain(
                place,
                f"the event runs from {onset:g} to {offset:g}. Times are seconds from the "
                f"recording's start, from 0 to {LONGEST_SECONDS:.0f}.",
            )
        elif offset < onset:
            self.complain(place, f"the offset {offset:g} is before the onset {onset:g}. Mend one.")
        else:
            for column, value in (extra or {}).items():
                if value is not None and value != "" and value == value:
                    self._extra[column][len(self._rows)] = value
            self._rows.append((recording, onset, offset, label, f"{self.source}, {place}"))

    def add_to_last(self, extra: dict[str, Any]) -> None:
        for column, value in extra.items():
            self._extra[column][len(self._rows) - 1] = value

    def events(self) -> Events:
        table = np.array(self._rows, object).reshape(-1, 5)
        extra = {"_origin": table[:, 4]}
        for column, given in self._extra.items():
            numeric = column in NUMERIC_COLUMNS
            values = [given.get(row, np.nan if numeric else "") for row in range(len(table))]
            extra[column] = (
                np.array(values, float) if numeric else np.array(list(map(str, values)), object)
            )
        recording, onset, offset, label = table.T[:4]
        return Events(
            recording, onset, offset, label, extra, self.durations, self.labels, self.reviewed
        )
