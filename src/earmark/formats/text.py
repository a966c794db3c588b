"""What every reader needs: users' files as rows of cells, and a collector for their events."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from earmark.errors import EarmarkError, some
from earmark.events import LONGEST_SECONDS, Events, are_times
from earmark.names import folded

LARGEST_FILE = 500_000_000
SAMPLE_ROWS = 60  # A header, or the first event, is looked for this far down.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
SEPARATORS = ("\t", ";", ",", "|", " ")
BLANKS = frozenset(["", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "\\n"])
_SWALLOWED_ROW = re.compile(r"[\r\n](?:[^\t\r\n]*\t)*?\d[\d.,:]*\t\d[\d.,:]*\t")
_AS_PICTURES = str.maketrans("\t\n\r", "␉␊␍")
_FROM_PICTURES = str.maketrans("␉␊␍", "\t\n\r")
_CLOCK = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]?\d(?:\.\d*)?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
NUMERIC_COLUMNS = ("confidence", "low_hz", "high_hz")
UNNAMED = "event"  # The label in a file that marks one kind of sound and never names it.


# Users' text files as rows of cells, and cells as numbers.


type Row = tuple[int, list[str]]  # The line number, and the cells without outer spaces.


def read_text(path: Path) -> str:
    import chardet

    data = _read_bytes(path)
    found = chardet.detect(data, include_encodings=ENCODINGS, max_bytes=len(data) + 1)
    try:
        text = data.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError:
        raise _not_text(path) from None
    if "\0" in text:
        raise _not_text(path)
    return text.lstrip("\ufeff")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > LARGEST_FILE
            most = -1 if path.is_file() else LARGEST_FILE + 1  # A pipe states no size.
            data = b"" if too_large else file.read(most)
    except OSError as error:
        raise EarmarkError(f"{path}: {error.strerror}.") from None
    if too_large or len(data) > LARGEST_FILE:
        raise EarmarkError(f"{path} is over the limit of 500 MB for one table. Split it.")
    return data


def _not_text(path: Path) -> EarmarkError:
    is_workbook = path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers")
    what = "is a workbook, which is not read" if is_workbook else "is not text that can be read"
    return EarmarkError(f"{path} {what}. Save it as CSV in UTF-8.")


def lines(text: str) -> Iterator[str]:
    """With their ends. Unlike `str.splitlines`, it leaves a label with a form feed in one piece."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")


@dataclass(frozen=True)
class Rows:
    """The rows of a table that are not blank. Each pass splits them again, so that none is kept."""

    text: str
    separator: str
    has_quoting: bool = False  # Otherwise a quotation mark is read as any other character.
    skipped: int = 0

    def first(self, count: int = SAMPLE_ROWS) -> list[Row]:
        return list(islice(self, count))

    def after(self, count: int) -> Rows:
        return replace(self, skipped=self.skipped + count)

    def __iter__(self) -> Iterator[Row]:
        rows = self._quoted() if self.has_quoting else self._plain()
        return islice(rows, self.skipped, None)

    def _plain(self) -> Iterator[Row]:
        separator = self.separator
        for count, line in enumerate(lines(self.text), 1):
            raw = line.split(separator)
            if separator == " ":  # Several spaces are one separator.
                raw = list(filter(None, raw))
            if any(cells := list(map(str.strip, raw))):
                yield count, cells

    def _quoted(self) -> Iterator[Row]:
        text, separator = self.text, self.separator
        reader = csv.reader(lines(text), delimiter=separator, skipinitialspace=True, strict=True)
        for raw in reader:
            if any(cells := list(map(str.strip, raw))):
                yield reader.line_num, cells


def split_rows(text: str, fit: Callable[[list[Row]], tuple[int, ...]]) -> Rows:
    """Split a table by the separator with which its first rows `fit` best."""
    head = text[: 1 << 20].rstrip()
    fits = {s: fit(_rows(head, s, SAMPLE_ROWS).first()) for s in SEPARATORS if s in head}
    separator = max(fits, key=fits.__getitem__, default="\t")
    if separator == " " and not any(fits[separator]):
        separator = "\t"
    return _rows(text, separator)


def _rows(text: str, separator: str, most: int | None = None) -> Rows:
    """Quotation marks are taken to quote if that makes sense of the first `most` rows."""
    quoted = Rows(text, separator, has_quoting=True)
    with suppress(csv.Error):
        # Between tabs, a lone quote is a character in a name. It must not swallow rows.
        rows = (cells for _, cells in islice(quoted, most) if "\t" in "".join(cells))
        if '"' in text and not any(map(_SWALLOWED_ROW.search, chain.from_iterable(rows))):
            return quoted
    return Rows(text, separator)


def on_one_line(text: str) -> str:
    """For tools that cannot quote a tab or a line break: Unicode's pictures of them."""
    return text.translate(_AS_PICTURES)


def from_one_line(text: str) -> str:
    return text.translate(_FROM_PICTURES)


def protected(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unprotected(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def number(cell: str) -> float | None:
    """A number or a time as people write them, NaN for a blank, or None for anything else."""
    try:
        return None if "_" in cell else float(cell)
    except ValueError:
        cell = cell.lower().replace("\u2212", "-")
    if cell in BLANKS:
        return math.nan
    if cell.endswith("%"):
        value = number(cell.rstrip("% "))
        return None if value is None else value / 100
    cell = re.sub(r" ?(s|sec|secs|seconds)$", "", cell)
    if (thousands := _THOUSANDS.fullmatch(cell)) and not _GROUPED.fullmatch(cell):
        cell = cell.replace(thousands[1], "")
    cell = cell.replace(",", ".")
    if clock := _CLOCK.fullmatch(cell):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3])
    try:
        return None if "_" in cell else float(cell)
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    value = number(cell)
    return value is not None and not math.isnan(value)


def ambiguous_number(cells: list[str], separator: str) -> str | None:
    """A cell such as 1,234 whose mark could group thousands, going by the other cells."""
    if "," not in "".join(cells):
        return None
    cells = [cell for cell in cells if cell[:1].isdigit()]
    if not any("," in cell for cell in cells):
        return None
    doubtful = {cell[-4]: cell for cell in cells if _GROUPED.fullmatch(cell)}
    if not doubtful:
        return None
    marks = (re.findall("[.,]", cell)[-1:] for cell in cells if not _GROUPED.fullmatch(cell))
    decimal = {mark[0] if mark else "whole" for mark in marks}
    if "." in doubtful and "," in decimal and "." not in decimal:
        return doubtful["."]
    if "," in doubtful and "," not in decimal:
        has_dots = "." in decimal or "." in doubtful
        return doubtful[","] if has_dots or (decimal and separator != ";") else None
    return None


def cell_at(cells: Sequence[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


# Gathers the rows that a reader finds into Events, and its problems by file and row.


type Columns = dict[str, np.ndarray]

EVENT_COLUMNS = ("_place", "_recording", "_onset", "_offset", "_label")  # No carried one begins so.


@dataclass
class Collector:
    source: str  # The file, for messages.
    name: str  # The recording, where the file does not name one.
    label_column: str | None = None
    problems: list[str] | None = None  # If given, bad rows are listed here and skipped.
    labels: tuple[str, ...] = ()
    durations: dict[str, float | None] = field(default_factory=dict)
    reviewed: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    annotators: dict[str, dict[str, None]] = field(default_factory=dict)
    threshold: float | None = None
    has_verdicts: bool = False
    whole: set[str] = field(default_factory=set)  # As in `Events`.
    choices: list[str] = field(default_factory=list)  # What `label_column` could have named here.
    paths: dict[str, int] = field(default_factory=dict)  # See `named_by_path`.
    # A reader adds its events one by one, or else a whole table of them.
    _rows: list[dict[str, Any]] = field(default_factory=list)
    _table: Columns | None = None

    def complain(self, place: str, message: str) -> None:
        message = f"{self.source}, {place}: {message}"
        if self.problems is None:
            raise EarmarkError(message)
        self.problems.append(message)

    def choose(self, choices: Iterable[str]) -> str | None:
        """The column, tier or control that the user asked for, or None for the file's usual one.

        A file that offers no choice is read as it is, so that a folder can mix formats.
        """
        self.choices = list(dict.fromkeys(choices))
        if self.label_column is None:
            return None
        if self.label_column in self.choices:
            return self.label_column
        alike = (name for name in self.choices if folded(name) == folded(self.label_column))
        chosen = next(alike, None)
        if chosen is None and len(self.choices) > 1:
            raise self.no_such_choice()
        return chosen

    def no_such_choice(self) -> EarmarkError:
        return EarmarkError(
            f"{self.source} has no labels under {self.label_column!r}. "
            f"For --label-column it has {some(self.choices, 20)}."
        )

    def named_by_path(self, path: str, name: str = "") -> str:
        """For a tool that gives the audio's path on its own machine, and perhaps a shorter name.

        The path stands for the recording until all files are read. Then only so much of it is kept
        as `name` has, or as tells it from the others.
        """
        path = path.replace("\\", "/")
        if name and not f"/{path}".endswith(f"/{name}"):
            return name
        if path:
            self.paths[path] = name.count("/") + 1
        return path

    def heard_by(self, recording: str, annotator: object) -> None:
        """This person listened, whether or not they marked anything."""
        if annotator is not None and annotator != "":
            self.annotators.setdefault(recording, {})[str(annotator)] = None

    def mark_thresholded(self) -> None:
        """For a detector that lists only what passed its threshold, and does not give that."""
        confidence = self._columns().get("confidence")
        self.threshold = 0.0 if confidence is None else float(np.nanmin(confidence))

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
        if self.has_good_times(place, recording, onset, offset):
            given = {name: value for name, value in (extra or {}).items() if not _is_blank(value)}
            event = (place, recording, onset, offset, label)
            self._rows.append(dict(zip(EVENT_COLUMNS, event, strict=True)) | given)

    def add_table(self, table: Columns) -> None:
        """All of a file's events, whose times were checked. Blank further columns are dropped."""
        self._table = {
            name: column
            for name, column in table.items()
            if name in EVENT_COLUMNS or not all(map(_is_blank, column))
        }

    def add_reviewed(self, place: str, recording: str, onset: float, offset: float) -> None:
        """A stretch in which every event was marked, or with NaN for both times, the recording."""
        if not self.has_good_times(place, recording, onset, offset):
            return
        if math.isnan(onset):
            self.whole.add(recording)
        else:
            self.reviewed.setdefault(recording, []).append((onset, offset))

    def has_good_times(self, place: str, recording: str, onset: float, offset: float) -> bool:
        self.durations.setdefault(recording, None)
        if are_times(onset, offset) or (math.isnan(onset) and math.isnan(offset)):
            return True
        if math.isnan(onset) or math.isnan(offset):
            self.complain(place, "only one of onset and offset is given. Give both, or neither.")
        elif onset < 0 or offset > LONGEST_SECONDS:
            self.complain(
                place,
                f"the event runs from {onset:g} to {offset:g}. Times are seconds from the "
                f"recording's start, from 0 to {LONGEST_SECONDS:.0f}.",
            )
        else:
            self.complain(place, f"the offset {offset:g} is before the onset {onset:g}. Mend one.")
        return False

    def _columns(self) -> Columns:
        if self._table is not None:
            return self._table
        table = {}
        for name in dict.fromkeys(chain(EVENT_COLUMNS, *self._rows)):
            if name in ("_onset", "_offset", *NUMERIC_COLUMNS):
                table[name] = np.array([row.get(name, np.nan) for row in self._rows], float)
            else:
                table[name] = np.array([str(row.get(name, "")) for row in self._rows], object)
        return table

    def events(self) -> Events:
        extra = dict(self._columns())
        recording, onset, offset, label = map(extra.pop, EVENT_COLUMNS[1:])
        extra["_file"] = repeated(self.source, len(onset))
        if self.has_verdicts:
            extra.setdefault("verdict", np.zeros(0, object))  # A table without rows.
        annotators = {name: tuple(people) for name, people in self.annotators.items()}
        events = Events(
            recording,
            onset,
            offset,
            label,
            extra,
            durations=self.durations,
            labels=self.labels,
            reviewed={n: spans for n, spans in self.reviewed.items() if n not in self.whole},
            whole=frozenset(self.whole),
            annotators=annotators,
            threshold=self.threshold,
        )
        return _composed_alike(events)


def repeated(text: str, count: int) -> np.ndarray:
    """A column whose cells are all one string. `np.full` would make a copy for each."""
    return np.array([text], object).repeat(count)


def _is_blank(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _composed_alike(events: Events) -> Events:
    """An accent can be one character with its letter, or a second one. Both are the same label."""
    composed = {label: unicodedata.normalize("NFC", label) for label in events.labels}
    uses = Counter(composed.values())
    twins = {label: usual for label, usual in composed.items() if uses[usual] > 1}
    return events.renamed({}, twins) if twins else events
