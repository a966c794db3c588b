"""Users' text files as rows of cells, and cells as numbers."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from earmark.errors import EarmarkError

LARGEST_FILE = 2**31
SAMPLE_ROWS = 60  # A header, or the first event, is looked for this far down.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = ("\t", ";", ",", "|", " ")
BLANKS = frozenset(["", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "\\n"])

type Row = tuple[int, list[str]]  # The line number, and the cells without outer spaces.

_CLOCK = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]?\d(?:\.\d*)?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    try:
        if path.stat().st_size > LARGEST_FILE:
            raise EarmarkError(f"{path} is over the limit of 2 GiB for one table. Split it.")
        # A table has too little text to tell more encodings apart, or to be judged as prose.
        text = from_bytes(path.read_bytes(), threshold=9, cp_isolation=ENCODINGS).best()
    except OSError as error:
        raise EarmarkError(f"{path}: {error.strerror}.") from None
    if text is None or "\0" in str(text):
        raise EarmarkError(f"{path} is not text that can be read. Save it as CSV in UTF-8.")
    return str(text).lstrip("\ufeff")


def split_rows(text: str, fit: Callable[[list[Row]], int]) -> tuple[list[Row], str]:
    """The rows that are not blank, and the separator, chosen by how well the first rows `fit`."""
    head = text[: 1 << 20].rstrip()
    samples = {s: _rows(head, s, SAMPLE_ROWS) for s in SEPARATORS if s in head} or {"\t": []}
    separator = max(samples, key=lambda s: fit(samples[s]))
    if not fit(samples[separator]):
        separator = "\t"
    return _rows(text, separator, None), separator


def _rows(text: str, separator: str, most: int | None) -> list[Row]:
    try:
        rows = list(islice(_parsed(text, separator, strict=True), most))
        # Between tabs, a lone quote is a character in a name. It must not swallow rows.
        if not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells):
            return rows
    except csv.Error:
        pass
    return unquoted_rows(text, separator, most)


def unquoted_rows(text: str, separator: str, most: int | None = None) -> list[Row]:
    """The rows that are not blank, with a quotation mark read as any other character."""
    try:
        return list(islice(_parsed(text, separator, quoting=csv.QUOTE_NONE), most))
    except csv.Error:  # A cell of over 128 KiB: this is not the separator, or not a table.
        return [(1, [text[:80]])]


def _parsed(text: str, separator: str, **options: int) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)  # type: ignore[arg-type]
    for raw in reader:
        if any(cells := [cell.strip() for cell in raw]):
            yield reader.line_num, cells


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


def ambiguous_number(cells: Iterable[str], separator: str) -> str | None:
    """A cell such as 1,234 whose mark could group thousands, going by the other cells."""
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
