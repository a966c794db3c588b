"""From a table's rows to events, once a reader has said which column is which.

The rows become `Records`, which hold their text by column. A tool's reader may change those, and
`add_records` then makes events of them.
"""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import batched, chain, islice
from operator import itemgetter
from typing import Any

import numpy as np

from earmark.errors import EarmarkError
from earmark.events import are_times
from earmark.formats.columns import UNITS, Layout
from earmark.formats.text import (
    BLANKS,
    EVENT_COLUMNS,
    NUMERIC_COLUMNS,
    UNNAMED,
    Collector,
    Columns,
    Row,
    ambiguous_number,
    cell_at,
    number,
    repeated,
)
from earmark.names import has_audio_suffix

VERDICTS = {
    **dict.fromkeys(["", "yes", "y", "true", "1", "1.0", "present", "pos"], "yes"),
    **dict.fromkeys(["no", "n", "false", "0", "0.0", "absent", "neg"], "no"),
    **dict.fromkeys(["not_present", "not present"], "no"),
    **dict.fromkeys(["unsure", "?", "unk"], "unsure"),
    "reviewed": "reviewed",
}
_TIMES = ("onset", "offset", "length", "file_offset")
_NUMBERS = (*_TIMES, *NUMERIC_COLUMNS, "threshold")
# A comment or a total. A spreadsheet's error, such as #REF!, is neither.
_SUMMARY = re.compile(r"#(?![\w/]+[!?]$|N/A$|#+$).*|(sub|grand )?totals?\b.*|sum:?", re.IGNORECASE)
_ROWS_AT_A_TIME = 256


# Leaving out the rows that are no data.


def without_furniture(rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    """Without repeated headers, comments, totals and remarks. A row of units sets the layout's."""
    first, rows = peek(rows, 1)
    if first and layout.header:
        layout.units |= _stated_units(first[0][1], layout)
    first, kept = peek((row for row in rows if not _is_furniture(row[1], layout)), 5)
    if layout.columns.get("recording") == 0 and any(has_audio_suffix(c[0]) for _, c in first):
        return (row for row in kept if not _is_remark(row[1]))
    return kept


def peek(rows: Iterable[Row], count: int) -> tuple[list[Row], Iterator[Row]]:
    """The first rows, and all of them."""
    rows = iter(rows)
    first = list(islice(rows, count))
    return first, chain(first, rows)


def _stated_units(cells: list[str], layout: Layout) -> dict[str, float]:
    """By role, if this row gives the unit of a time where its number belongs, and no number."""
    texts = {r: cell_at(cells, c).strip("()[]").lower() for r, c in layout.columns.items()}
    numeric = {role: text for role, text in texts.items() if role in _NUMBERS and text}
    units = {role: UNITS[text] for role, text in numeric.items() if text in UNITS}
    times = numeric.keys() & _TIMES
    return units if times and times <= units.keys() else {}


def _is_furniture(cells: list[str], layout: Layout) -> bool:
    if not cell_at(cells, layout.columns.get("onset"))[:1].isdigit() and (
        cells == layout.header or {"", "-"}.issuperset(cells) or _stated_units(cells, layout)
    ):
        return True
    if not _sums_up(cells[0]):
        return False
    # A label or a recording may be called "#3" or "total".
    if layout.columns.get("label") == 0:
        return not any(cells[1:])
    has_label = cell_at(cells, layout.columns.get("label"))
    return layout.columns.get("onset") == 0 or not has_label


@lru_cache(maxsize=256)  # A recording's name comes again and again.
def _sums_up(cell: str) -> bool:
    return bool(_SUMMARY.fullmatch(cell)) and not has_audio_suffix(cell)


def _is_remark(cells: list[str]) -> bool:
    """Among names of audio files, a lone sentence or ruled line is not a recording."""
    if any(cells[1:]) or has_audio_suffix(cells[0]):
        return False
    return " " in cells[0] or not any(map(str.isalnum, cells[0]))


# The rest, by column.


def each(function: Callable[..., Any], *columns: Iterable[Any]) -> np.ndarray:
    """Make a column by applying a function to the cells of others, once for cells that repeat."""
    return np.fromiter(map(cache(function), *columns, strict=True), object)


def where(test: Callable[..., Any], *columns: Iterable[Any]) -> np.ndarray:
    """Mark the rows whose cells pass a test."""
    return each(test, *columns).astype(bool)


@dataclass
class Records:
    """Each column is an array of strings, with a cell for each row."""

    places: np.ndarray  # Such as "line 7".
    fields: Columns  # By role.
    carried: Columns  # The further columns, by header.
    labels: np.ndarray  # Each cell is a tuple, since a row may have several labels or none.

    def __len__(self) -> int:
        return len(self.places)

    def field(self, role: str) -> np.ndarray:
        return self.fields[role] if role in self.fields else repeated("", len(self))

    def take(self, rows: np.ndarray) -> Records:
        return Records(
            self.places[rows],
            {role: column[rows] for role, column in self.fields.items()},
            {name: column[rows] for name, column in self.carried.items()},
            self.labels[rows],
        )

    def clear(self, rows: np.ndarray) -> None:
        """The rows of this mask now say only that their recordings were listened to."""
        for role in self.fields.keys() - {"recording", "verdict"}:
            self.fields[role] = np.where(rows, "", self.fields[role])
        self.labels = each(lambda labels, cleared: () if cleared else labels, self.labels, rows)


def to_records(rows: Iterable[Row], layout: Layout, into: Collector, unit: str = "line") -> Records:
    at = layout.columns | {name: c for name, c in layout.others.items() if name in NUMERIC_COLUMNS}
    carried: dict[str, int] = {role: at[role] for role in ("annotator", "channel") if role in at}
    carried |= {name: c for name, c in layout.others.items() if name not in NUMERIC_COLUMNS}
    numeric = {column for role, column in at.items() if role in _NUMBERS}
    texts: dict[int, list[str]] = {column: [] for column in (*at.values(), *carried.values())}
    places: list[str] = []
    bands: dict[int, list[str]] = {}  # By record.
    for part in batched(_filled(rows, layout, into, unit, bands), _ROWS_AT_A_TIME, strict=False):
        numbers, cells = zip(*part, strict=True)
        places += [f"{unit} {line}" for line in numbers]
        for column, text in texts.items():
            own = map(itemgetter(column), cells)
            text += own if column in numeric else map(sys.intern, own)  # Names repeat a lot.

    def by_name(columns: dict[str, int]) -> Columns:
        return {name: np.fromiter(texts[column], object) for name, column in columns.items()}

    records = Records(np.fromiter(places, object), by_name(at), by_name(carried), np.zeros(0))
    for role, column in (("low_hz", 1), ("high_hz", 2)) if bands else ():
        records.fields[role] = records.field(role)
        for row, band in bands.items():
            if not cell_at(band, column).startswith("-"):  # -1 is "not set".
                records.fields[role][row] = cell_at(band, column)
    if "labels" in at:
        # AudioSet's names hold ", ", and its lists have no space after the comma.
        between = re.compile(r"[,;]" if layout.header else r",(?! )")
        records.labels = each(lambda cell: _stripped(between.split(cell)), records.field("labels"))
    else:
        records.labels = each(lambda cell: (cell,) if cell else (), records.field("label"))
    return records


def _filled(
    rows: Iterable[Row], layout: Layout, into: Collector, unit: str, bands: dict[int, list[str]]
) -> Iterator[Row]:
    """The rows, each with all of the layout's cells.

    A row in which Audacity gives the band of the label above goes into `bands` instead.
    """
    width = len(layout.header or ()) or 1 + max(layout.columns.values(), default=0)
    count = 0
    for line, cells in rows:
        if layout.header and any(cells[width:]):
            into.complain(
                f"{unit} {line}",
                f"there are more cells than the {width} in the header. "
                "Put quotes around a value that holds the separator.",
            )
        elif layout.header or cells[0] != "\\":
            count += 1
            yield line, cells if len(cells) >= width else cells + [""] * (width - len(cells))
        elif count:
            bands[count - 1] = cells


def _stripped(labels: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, labels)))


def with_verdicts(records: Records, role: str, into: Collector) -> Records:
    """The rows whose answer in that column can be understood, each with it as its verdict."""
    typed = records.field(role)
    verdicts = each(lambda cell: VERDICTS.get(cell.strip().lower(), ""), typed)
    for row in np.flatnonzero(verdicts == ""):
        into.complain(
            records.places[row], f"{role} is {typed[row]!r:.60}. Write yes, no or unsure."
        )
    records.fields["verdict"] = verdicts
    return records.take(verdicts != "")


# From text to events.


def add_records(records: Records, layout: Layout, separator: str, into: Collector) -> None:
    _refuse_ambiguous_numbers(records, separator, into)
    if "recording" not in layout.columns:
        into.cover("", into.name)
        records.fields["recording"] = repeated(into.name, len(records))
    if "verdict" in layout.columns:
        into.has_verdicts = True
        records = with_verdicts(records, "verdict", into)
    values, faults = _numbers(records, layout)
    onset, offset = _times(values, len(records))
    # Without onsets, a length is that of the recording.
    durations = None if "onset" in layout.columns else values.get("length")
    labels = _checked_labels(records, onset, offset, durations, faults, layout.blanks, into)

    if "threshold" in values:
        stated = values["threshold"][records.field("verdict") != "reviewed"]
        known = [*stated[~np.isnan(stated)].tolist(), into.threshold]
        into.threshold = min((value for value in known if value is not None), default=None)
    extra = {role: values[role] for role in NUMERIC_COLUMNS if role in values} | records.carried
    if into.has_verdicts:
        extra["verdict"] = records.field("verdict")
    rows = np.repeat(np.arange(len(records)), list(map(len, labels)))  # One for each label.
    own = [column[rows] for column in (records.places, records.fields["recording"], onset, offset)]
    own.append(np.fromiter(chain.from_iterable(labels), object))
    further = {name: column[rows] for name, column in extra.items()}
    into.add_table(dict(zip(EVENT_COLUMNS, own, strict=True)) | further)


def _checked_labels(
    records: Records,
    onsets: np.ndarray,
    offsets: np.ndarray,
    durations: np.ndarray | None,
    faults: dict[int, str],
    blanks: frozenset[str],
    into: Collector,
) -> list[tuple[str, ...]]:
    """Each row's labels, or none if it is no event. What else it says goes to the collector."""
    recordings, annotators = records.fields["recording"], records.carried.get("annotator")
    is_reviewed, has_labels = records.field("verdict") == "reviewed", records.labels.astype(bool)
    is_unnamed = not has_labels.any()

    def checked(row: int) -> tuple[str, ...]:
        place, recording, labels = records.places[row], recordings[row], records.labels[row]
        onset, offset = float(onsets[row]), float(offsets[row])
        if not is_whole[row]:
            fault = faults.get(row, "the file name is empty. Fill it in on every row.")
            into.complain(place, fault)
            return ()
        if durations is not None:
            into.cover(place, recording, float(durations[row]))
        if is_reviewed[row]:
            if any(label.lower() not in BLANKS for label in labels):
                into.complain(place, "a reviewed stretch is about every label. Clear its label.")
            into.add_reviewed(place, recording, onset, offset)
            labels = ()
        elif math.isnan(onset) and math.isnan(offset):
            labels = tuple(label for label in labels if label.lower() not in blanks)
        elif not labels and is_unnamed:
            labels = (UNNAMED,)
        elif not labels:
            into.complain(place, "the event has no label. Give it one, or delete the row.")
        if not labels:
            into.heard_by(recording, None if annotators is None else annotators[row])
        return labels if labels and into.has_good_times(place, recording, onset, offset) else ()

    is_whole = recordings != ""
    is_whole[list(faults)] = False
    for recording in dict.fromkeys(recordings[is_whole]):
        into.cover("", recording)
    # Most rows are plain events, which need no closer look.
    is_plain = is_whole & has_labels & ~is_reviewed & are_times(onsets, offsets)
    found = records.labels.tolist()
    for row in np.flatnonzero(~is_plain).tolist():
        found[row] = checked(row)
    return found


def _numbers(records: Records, layout: Layout) -> tuple[Columns, dict[int, str]]:
    """The numbers by role, with NaN for a blank, and by row why one cannot be read."""
    values, faults = {}, {}
    for role in (role for role in records.fields if role in _NUMBERS):
        cells, unit = records.fields[role], layout.units.get(role, 1)
        values[role] = column = np.array(list(map(number, cells)), float)
        for row in np.flatnonzero(np.isnan(column) & (cells != "")).tolist():
            if row not in faults and number(cells[row]) is None:
                hint = "a number of seconds or mm:ss.s" if role in _TIMES else "a number"
                faults[row] = f"the {role} is {cells[row]!r:.60}. Write {hint}."
        if unit != 1:
            is_clock = np.array([":" in cell for cell in cells], bool)
            values[role] = np.where(is_clock, column, _rounded(column * unit))
    return values, faults


def _times(values: Columns, count: int) -> tuple[np.ndarray, np.ndarray]:
    blank = np.full(count, np.nan)
    onset, offset = values.get("onset", blank), values.get("offset", blank)
    with np.errstate(invalid="ignore"):  # Infinite times are refused later.
        if "length" in values:
            offset = np.where(np.isnan(offset), _rounded(onset + values["length"]), offset)
        if "file_offset" not in values:
            return onset, offset
        # The times run on over several files, and this one does not.
        start, is_blank = values["file_offset"], np.isnan(values["file_offset"])
        end = _rounded(start + offset - onset)
    return np.where(is_blank, onset, start), np.where(is_blank, offset, end)


def _rounded(values: np.ndarray) -> np.ndarray:
    """To nine decimals, which takes away the error of a sum. NumPy's rounding would add its own."""
    return np.array([round(value, 9) for value in values.tolist()], float)


def _refuse_ambiguous_numbers(records: Records, separator: str, into: Collector) -> None:
    times = [records.fields[role] for role in _TIMES if role in records.fields]
    if doubt := ambiguous_number(list(chain.from_iterable(times)), separator):
        place = records.places[np.any([column == doubt for column in times], axis=0).argmax()]
        raise EarmarkError(
            f"{into.source}, {place}: the mark in {doubt!r} could be a decimal mark or "
            "could group thousands. Save the times with a decimal point and no grouping."
        )
