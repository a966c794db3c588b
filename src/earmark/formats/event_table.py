"""Event tables: DCASE's, DESED's, AudioSet's, Audacity's, Raven's and people's own."""

import csv
import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

from earmark.errors import EarmarkError
from earmark.events import Events
from earmark.formats import audacity, columns
from earmark.formats.collector import NUMERIC_COLUMNS, Collector
from earmark.formats.columns import Layout
from earmark.formats.text import (
    BLANKS,
    Row,
    ambiguous_number,
    cell_at,
    number,
    protected,
    split_rows,
    unprotected,
    unquoted_rows,
)
from earmark.names import has_audio_suffix, without_audio_suffix
from earmark.times import format_seconds

if TYPE_CHECKING:
    import pandas

UNNAMED = "event"  # The label in a file that marks one kind of sound and never names it.
_TIMES = ("onset", "offset", "length", "file_offset")
_UNITS = frozenset(["", "s", "(s)", "[s]", "sec", "seconds", "Hz"])
_SUMMARY = re.compile(r"#.*|(sub|grand )?totals?\b.*|sum:?", re.IGNORECASE)


def read(text: str, into: Collector) -> None:
    if audacity.recognises(text):  # It quotes nothing, so a quotation mark is part of a label.
        rows, separator = unquoted_rows(text, "\t"), "\t"
    else:
        rows, separator = split_rows(text, columns.fit)
    at = columns.header_row(rows)
    try:
        if at is None:
            layout, rows = columns.from_content(rows)
        else:
            layout, rows = columns.from_header(rows[at][1], into.label_column), rows[at + 1 :]
    except EarmarkError as error:
        raise EarmarkError(f"{into.source}: {error}") from None
    last = max([*layout.columns.values(), *layout.others.values(), 0])
    if separator == " " and layout.columns.get("label") == last:
        rows = [(line, [*cells[:last], " ".join(cells[last:]).strip()]) for line, cells in rows]
    if separator != "\t":
        rows = [(line, list(map(unprotected, cells))) for line, cells in rows]
    _read_rows(layout, rows, separator, into, "line")


def read_records(records: list[dict[str, Any]], into: Collector) -> None:
    """Rows that are already split, each a mapping from column names to values."""
    header = list(dict.fromkeys(key for record in records for key in record))
    if not header:
        return
    cells = ([record.get(key) for key in header] for record in records)
    rows = [
        ["" if v is None or str(v) == "<NA>" or v != v else str(v) for v in row] for row in cells
    ]
    try:
        layout = columns.from_header(list(map(str, header)), into.label_column)
        if not {"recording", "onset"} & set(layout.columns):
            raise EarmarkError("there is no filename column, and no onset column.")
    except EarmarkError as error:
        raise EarmarkError(f"{into.source}: {error}") from None
    _read_rows(layout, list(enumerate(rows, 1)), ";", into, "row")


def from_frame(frame: pandas.DataFrame) -> Events:
    into = Collector("The data frame", "audio", durations=dict(frame.attrs.get("durations", {})))
    read_records(frame.to_dict("records"), into)
    return into.events()


def _read_rows(layout: Layout, rows: list[Row], separator: str, into: Collector, unit: str) -> None:
    at = layout.columns
    rows = [row for row in rows if not _is_furniture(row[1], layout)]
    if at.get("recording") == 0 and any(has_audio_suffix(cells[0]) for _, cells in rows[:5]):
        rows = [row for row in rows if not _is_remark(row[1])]
    times = [cell_at(cells, at[role]) for role in _TIMES if role in at for _, cells in rows]
    if doubt := ambiguous_number(times, separator):
        line = next(line for line, cells in rows if doubt in cells)
        raise EarmarkError(
            f"{into.source}, {unit} {line}: the mark in {doubt!r} could be a decimal mark or "
            "could group thousands. Save the times with a decimal point and no grouping."
        )
    if "view" in at:
        rows = _one_row_a_selection(rows, layout, into)
    if "recording" not in at:
        into.cover("", into.name)
    events = [row for row in rows if row[1][0] != "\\"]
    unnamed = not any(cell_at(c, at.get("label", at.get("labels"))) for _, c in events)
    segments = not layout.header and ("labels" in at or _are_video_times(events, layout))

    carried = {key: at[key] for key in ("annotator", "channel") if key in at} | layout.others
    for line, cells in rows:
        place = f"{unit} {line}"
        if cells[0] == "\\":  # Audacity's frequency band for the label above.
            band = [number(cell_at(cells, column)) for column in (1, 2)]
            into.add_to_last({k: v for k, v in zip(NUMERIC_COLUMNS[1:], band, strict=True) if v})
            continue
        values = _numbers(cells, layout, place, into)
        if values is None:
            continue
        recording = cell_at(cells, at["recording"]) if "recording" in at else into.name
        if not recording:
            into.complain(place, "the file name is empty. Fill it in on every row.")
            continue
        onset = values.get("onset", math.nan)
        offset = values.get("offset", onset + values.get("length", 0))
        if not math.isnan(start := values.get("file_offset", math.nan)):
            onset, offset = start, round(start + offset - onset, 9)
        if segments and "onset" in at:  # The times say where in a video the clip was cut.
            if "labels" in at:
                recording = f"{recording}_{onset:.3f}_{offset:.3f}.wav"
            onset = offset = math.nan
        into.cover(place, recording, None if "onset" in at else values.get("length"))
        labels = list(_labels(cells, layout, timed=not math.isnan(onset)))
        if not labels and not (math.isnan(onset) and math.isnan(offset)):
            if not unnamed:
                into.complain(place, "the event has no label. Give it one, or delete the row.")
                continue
            labels = [UNNAMED]
        extra: dict[str, Any] = {key: values[key] for key in NUMERIC_COLUMNS if key in values}
        extra |= {name: cell_at(cells, column) for name, column in carried.items()}
        for label in labels:
            into.add(place, recording, onset, offset, label, extra)


def _is_furniture(cells: list[str], layout: Layout) -> bool:
    """A repeated header, a row of units, a comment or a total."""
    if cells == layout.header or (len(cells) > 2 and _UNITS.issuperset(cells)):
        return True
    if not _SUMMARY.fullmatch(cells[0]) or has_audio_suffix(cells[0]):
        return False
    first_is_label = layout.columns.get("label") == 0
    return not (first_is_label and any(cells[1:])) and not (
        layout.columns.get("recording") == 0 and cell_at(cells, layout.columns.get("label"))
    )


def _is_remark(cells: list[str]) -> bool:
    """Among names of audio files, a lone sentence or ruled line is not a recording."""
    if any(cells[1:]) or has_audio_suffix(cells[0]):
        return False
    return " " in cells[0] or not any(map(str.isalnum, cells[0]))


def _numbers(
    cells: list[str], layout: Layout, place: str, into: Collector
) -> dict[str, float] | None:
    if layout.header and any(cells[len(layout.header) :]):
        into.complain(
            place,
            f"there are more cells than the {len(layout.header)} in the header. "
            "Put quotes around a value that holds the separator.",
        )
        return None
    values = {}
    for role in (*_TIMES, *NUMERIC_COLUMNS):
        if role in layout.columns:
            cell = cell_at(cells, layout.columns[role])
            if (value := number(cell)) is None:
                hint = "a number of seconds or mm:ss.s" if role in _TIMES else "a number"
                into.complain(place, f"the {role} is {cell!r:.60}. Write {hint}.")
                return None
            values[role] = value * (1 if ":" in cell else layout.units.get(role, 1))
    return values


def _labels(cells: list[str], layout: Layout, timed: bool) -> Iterator[str]:
    if "label" in layout.columns:
        found = [cell_at(cells, layout.columns["label"])]
    else:
        listed = cell_at(cells, layout.columns.get("labels"))
        # AudioSet's names hold ", ", and its lists have no space after the comma.
        found = re.split(r"[,;]" if layout.header else r",(?! )", listed)
    for label in map(str.strip, found):
        if label and (timed or label.lower() not in BLANKS):
            yield label


def _are_video_times(rows: list[Row], layout: Layout) -> bool:
    """DCASE 2017's weak labels repeat the times in the clip's name."""
    if not {"recording", "onset"} <= set(layout.columns):
        return False
    late = False
    for _, cells in rows:
        name, *times = (cell_at(cells, layout.columns[k]) for k in ("recording", "onset", "offset"))
        if list(map(number, without_audio_suffix(name).split("_")[-2:])) != list(
            map(number, times)
        ):
            return False
        late = late or bool(number(times[0]))
    return late


def _one_row_a_selection(rows: list[Row], layout: Layout, into: Collector) -> list[Row]:
    """Raven repeats a selection for each view. The spectrogram's row has the frequencies."""
    at = layout.columns
    names = {cell_at(cells, at.get("recording")) for _, cells in rows}
    if len(names) > 1 and "file_offset" not in at:
        raise EarmarkError(
            f"{into.source} spans several files, so its times run on from one to the next. "
            "In Raven, add the measurement File Offset (s) and save the table again."
        )
    chosen: dict[tuple[str, ...], Row] = {}
    for row in rows:
        roles = ("selection", "recording", "channel", "onset", "offset")
        key = tuple(cell_at(row[1], at.get(role)) for role in roles)
        view = cell_at(row[1], at["view"])
        if key in chosen and view == cell_at(chosen[key][1], at["view"]):
            key = (*key, str(row[0]))
        if key not in chosen or view.lower().startswith("spectrogram"):
            chosen[key] = row
    return list(chosen.values())


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.12g}"
    return str(value)


def write(events: Events, file: TextIO, separator: str = "\t", header: bool = True) -> None:
    """The DCASE table. A recording without events gets a row with only its name."""
    table = {name: column.tolist() for name, column in events.columns.items()}
    text = protected if separator == "," else str
    for name, column in table.items():
        if name in ("onset", "offset"):
            table[name] = list(map(format_seconds, column))
        else:
            table[name] = [text(v) if isinstance(v, str) else format_value(v) for v in column]
    cells = list(zip(*table.values(), strict=True))
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    if header:
        writer.writerow(map(text, table))
    for recording, rows in events.rows_by_recording().items():
        name_only = [(text(recording), *[""] * (len(table) - 1))]
        writer.writerows([cells[row] for row in rows] or name_only)
