"""The tools of field recordists: Audacity, Raven, BirdNET and Kaleidoscope."""

import csv
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

import numpy as np

from earmark.errors import AudioError, EarmarkError
from earmark.events import Events, format_seconds, format_value
from earmark.formats import columns
from earmark.formats.columns import Layout, named
from earmark.formats.records import Records, add_records, each, to_records, where, without_furniture
from earmark.formats.tables import further_columns, silent_annotators, with_reviewed_rows
from earmark.formats.text import (
    Collector,
    Rows,
    cell_at,
    from_one_line,
    is_number,
    lines,
    number,
    on_one_line,
    repeated,
)
from earmark.names import match_recordings

# An onset, an offset and a label. Or a backslash, and the band of the label above.
_AUDACITY_LINE = re.compile(r"(-?\d+[.,]\d{6}|\\)\t-?\d+[.,]\d{6}(\t[^\t]*)?")
_RAVEN_COLUMNS = {
    "selection": "Selection",
    "view": "View",
    "channel": "Channel",
    "onset": "Begin Time (s)",
    "offset": "End Time (s)",
    "low_hz": "Low Freq (Hz)",
    "high_hz": "High Freq (Hz)",
    "recording": "Begin File",
    "file_offset": "File Offset (s)",
}
_PATH = "Begin Path"
# Raven's measurements that have no unit in brackets.
_PLAIN_MEASUREMENT = re.compile(
    r"(Begin|End) (File|Path|Date|Date Time|Clock Time|Hour)|Energy|PFC .*|.* (Rel\.?|Relative)",
    re.IGNORECASE,
)
_BIRDNET_NAMES = (
    "Common Name",
    "common_name",
    "Species Code",
    "Scientific Name",
    "scientific_name",
)
_BIRDNET_RESULTS = re.compile(r"(^|\.)BirdNET[._]", re.IGNORECASE)
_BIRDNET_SIDE_FILE = re.compile(r"BirdNET[._](.*params\.csv|.*\.list\.txt)", re.IGNORECASE)
_KALEIDOSCOPE_IDS = ("AUTO ID*", "AUTO ID", "TOP1MATCH*", "TOP1MATCH", "common_name")
_KALEIDOSCOPE_SIDE_FILES = ("log.txt", "meta.csv", "idsummary.csv", "gps.csv")


# Audacity's label track.


def is_audacity(text: str) -> bool:
    """Whether every line is as Audacity saves it, with six decimals."""
    return all(_AUDACITY_LINE.fullmatch(line) for line in map(str.rstrip, lines(text)) if line)


def read_audacity(text: str, into: Collector) -> None:
    """Audacity quotes nothing and has no header, so whatever follows the times is the label."""
    layout = Layout({"onset": 0, "offset": 1, "label": 2})
    records = to_records(Rows(text, "\t"), layout, into)
    records.labels = each(_from_one_line, records.labels)
    add_records(records, layout, "\t", into)


def _from_one_line(labels: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(from_one_line, labels))


def write_audacity(events: Events, file: TextIO) -> None:
    unset = np.full(len(events), np.nan)
    low, high = (events.extra.get(key, unset) for key in ("low_hz", "high_hz"))
    for event, *band in zip(events, low, high, strict=True):
        file.write(f"{event.onset:.6f}\t{event.offset:.6f}\t{on_one_line(event.label)}\n")
        if not all(map(math.isnan, band)):
            bottom, top = np.nan_to_num(band, nan=-1)
            file.write(f"\\\t{bottom:.6f}\t{top:.6f}\n")


# Raven's selection table, as Raven, BirdNET and Earmark write it.


def is_raven(header: list[str]) -> bool:
    marks = ("Selection", "View", "Begin File", _PATH, "File Offset (s)", "File Offset")
    return (
        named(header, "Begin Time (s)", "Begin Time") is not None
        and named(header, *marks) is not None
    )


def read_raven(header: list[str], rows: Rows, into: Collector) -> None:
    layout = _raven_layout(header, rows, into)
    records = _one_a_selection(to_records(without_furniture(rows, layout), layout, into))
    fields = records.fields
    if "path" in fields:
        has_names = named(header, "Begin File") is not None
        names = fields["recording"] if has_names else repeated("", len(records))
        tells_more = (fields["path"] != "") & (fields["path"] != names)
        paths, names = fields["path"][tells_more], names[tells_more]
        fields["recording"][tells_more] = each(into.named_by_path, paths, names)
        records.carried[_PATH] = np.where(tells_more, fields["path"], "")
    records.labels = each(_from_one_line, records.labels)
    has_no_band = where(_has_no_band, records.field("view"), records.field("high_hz"))
    for role in fields.keys() & {"low_hz", "high_hz"}:
        fields[role][has_no_band] = ""
    _refuse_times_of_a_sequence(records, into)
    records.clear(_placeholders(records))
    add = add_birdnet if is_birdnet(header) else add_records
    add(records, layout, rows.separator, into)


def _has_no_band(view: str, high_hz: str) -> bool:
    """A waveform has no frequencies. Its row gives the whole range, or none."""
    return view.lower().startswith("waveform") or number(high_hz) == 0


def _raven_layout(header: list[str], rows: Rows, into: Collector) -> Layout:
    at = {role: named(header, name, name.split(" (")[0]) for role, name in _RAVEN_COLUMNS.items()}
    at["path"] = named(header, _PATH)
    at["recording"] = named(header, "Begin File", _PATH)
    if at["offset"] is None:
        at["length"] = named(header, "Delta Time (s)")
        if at["length"] is None:
            raise EarmarkError(f"{into.source} is a Raven table without the column End Time (s).")
    # People add columns of their own, under the names that plain tables have.
    for role in ("recording", "confidence", "annotator", "threshold", "verdict"):
        found = (c for c, name in enumerate(header) if columns.has_role(name, role))
        if at.get(role) is None:
            at[role] = next(found, None)
    annotations = _annotations(header, set(range(len(header))) - set(at.values()), rows)
    at["label"] = columns.label_column(header, annotations, into, usual_column(header))
    if at["label"] is None and len(annotations) > 1:
        raise columns.which_labels([header[column] for column in annotations], into)
    if at["label"] is None and annotations:
        at["label"] = annotations[0]
    return columns.with_others(header, at)


def _annotations(header: list[str], among: set[int], rows: Rows) -> list[int]:
    """The columns in which someone typed. A measurement is never a label."""

    def is_typed(column: int, cell: str) -> bool:
        is_text = cell.isdigit() or not is_number(cell)
        return is_text or columns.has_role(header[column], "label")

    candidates = {
        column
        for column in among
        if (name := header[column])
        and not (columns.is_measurement(name) or _PLAIN_MEASUREMENT.fullmatch(name))
    }
    untyped = set(candidates)
    for _, cells in rows:
        untyped -= {c for c in untyped if (cell := cell_at(cells, c)) and is_typed(c, cell)}
        if not untyped:
            break
    return sorted(candidates - untyped)


def _one_a_selection(records: Records) -> Records:
    """Raven repeats a selection for each view. The spectrogram's row has the frequencies."""
    views = records.field("view")
    if len(set(views)) < 2:
        return records
    roles = ("selection", "recording", "channel", "onset", "offset", "verdict")
    chosen: dict[tuple, int] = {}
    for row, key in enumerate(zip(*map(records.field, roles), records.labels, strict=True)):
        if key in chosen and views[row] == views[chosen[key]]:
            key = (*key, row)
        if key not in chosen or views[row].lower().startswith("spectrogram"):
            chosen[key] = row
    return records.take(np.array(list(chosen.values())))


def _placeholders(records: Records) -> np.ndarray:
    """A selection without length or label at a file's start says that the file has no events."""
    found = (records.field("onset") == records.field("offset")) & ~records.labels.astype(bool)
    found[found] = where(lambda cell: number(cell) == 0, records.field("file_offset")[found])
    return found


def _refuse_times_of_a_sequence(records: Records, into: Collector) -> None:
    """Over several files, Begin Time runs on. Only a file with an offset places a selection."""
    fields, lacking = records.fields, None
    if "file_offset" in fields and "recording" not in fields:
        times = zip(fields["onset"], fields["file_offset"], strict=True)
        if any(abs((number(a) or 0) - (number(b) or 0)) > 0.01 for a, b in times):
            lacking = "Begin File"
    elif "recording" in fields and "file_offset" not in fields:
        # Raven names a table after the first file, in which both kinds of time are the same.
        files = set(fields["recording"])
        table = into.name.rpartition("/")[2]
        if len(match_recordings(files, [table])) < len(files):
            lacking = "File Offset (s)"
    if lacking:
        raise EarmarkError(
            f"{into.source} may span several files, so that its times run on from one to the next. "
            f"In Raven, add the measurement {lacking} and save the table again. A table about one "
            "recording can be named after it instead."
        )


def write_raven(events: Events, file: TextIO, audio: Mapping[str, Path]) -> None:
    """Begin Time runs on from each recording to the next, as in a Raven sequence.

    That needs their lengths. Without them it is the time within the file, as File Offset always is.
    """
    events = with_reviewed_rows(events)
    onsets, offsets = np.nan_to_num([events.onset, events.offset])  # A whole recording has none.
    further = further_columns(events)
    if "Annotation" in further:
        further["Annotation 2"] = further.pop("Annotation")
    others = [
        name for name in further if name not in (*_RAVEN_COLUMNS, *_RAVEN_COLUMNS.values(), _PATH)
    ]
    header = [*_RAVEN_COLUMNS.values(), "Annotation", *others, _PATH]
    writer = csv.writer(file, delimiter="\t", lineterminator="\n")
    writer.writerow("Confidence" if name == "confidence" else name for name in header)
    is_sequence = all(list(events.durations.values())[:-1])
    count, start = 0, 0.0
    for recording, rows in events.rows_by_recording().items():
        selections = [
            {name: format_value(column[row]) for name, column in further.items()}
            | _place(start, onsets[row], offsets[row])
            | {"Annotation": events.label[row]}
            for row in rows
        ]
        if len(events.durations) > 1 or events.annotators or "verdict" in further:
            silent = silent_annotators(events, recording, rows)
            selections += [{"annotator": who} | _place(start, 0, 0) for who in silent]
        sound = audio.get(recording)
        top = _top_frequency(sound) if selections else "0"
        for cells in selections:
            count += 1
            cells |= {
                "Selection": str(count),
                "View": "Spectrogram 1",
                "Channel": cells.get("channel") or "1",
                "Low Freq (Hz)": cells.get("low_hz") or "0",
                "High Freq (Hz)": cells.get("high_hz") or top,
                "Begin File": recording,
                _PATH: str(sound.absolute()) if sound else cells.get(_PATH) or recording,
            }
            writer.writerow(on_one_line(cells.get(name, "")) for name in header)
        if is_sequence:
            start += events.durations[recording] or 0


def _place(start: float, onset: float, offset: float) -> dict[str, str]:
    return {
        "Begin Time (s)": format_seconds(round(start, 6) + round(onset, 6)),
        "End Time (s)": format_seconds(round(start, 6) + round(offset, 6)),
        "File Offset (s)": format_seconds(round(onset, 6)),
    }


def _top_frequency(sound: Path | None) -> str:
    """Raven needs a box. An event without a band gets the recording's whole range, or no height."""
    if sound is None or not sound.is_file():
        return "0"
    from earmark.audio import read_rate

    try:
        return format_value(read_rate(sound) / 2)
    except AudioError:
        return "0"


# The results of BirdNET and Kaleidoscope, which list what passed their own thresholds.


def is_side_file(path: Path) -> bool:
    """A file of settings or totals that the tool leaves among its results."""
    if path.name.lower() in _KALEIDOSCOPE_SIDE_FILES:
        return any(path.with_name(name).exists() for name in ("id.csv", "cluster.csv"))
    return bool(_BIRDNET_SIDE_FILE.fullmatch(path.name))


def has_birdnet_name(path: Path) -> bool:
    """Its results for Audacity have no header, so only their name marks them."""
    return bool(_BIRDNET_RESULTS.search(path.name))


def is_birdnet(header: list[str]) -> bool:
    names = sum(named(header, name) is not None for name in _BIRDNET_NAMES)
    return names > 1 and named(header, "Confidence") is not None


def usual_column(header: list[str]) -> int | None:
    """Of BirdNET's several names for a species, the one that people read."""
    return named(header, *_BIRDNET_NAMES) if is_birdnet(header) else None


def read_birdnet(header: list[str], rows: Rows, into: Collector) -> None:
    """Its `csv` and `r` tables. Its others are Raven's, Kaleidoscope's and Audacity's."""
    layout = columns.from_header(header, into, usual_column(header))
    records = to_records(without_furniture(rows, layout), layout, into)
    if "recording" in records.fields:
        records.fields["recording"] = each(into.named_by_path, records.fields["recording"])
    add_birdnet(records, layout, rows.separator, into)


def add_birdnet(records: Records, layout: Layout, separator: str, into: Collector) -> None:
    is_empty = where(lambda labels: "nocall" in labels, records.labels)
    records.clear(is_empty | (records.carried.get("Species Code") == "nocall"))
    add_records(records, layout, separator, into)
    into.mark_thresholded()


def is_kaleidoscope(header: list[str]) -> bool:
    return all(named(header, name) is not None for name in ("IN FILE", "DURATION"))


def read_kaleidoscope(header: list[str], rows: Rows, into: Collector) -> None:
    """A person's MANUAL ID goes before the classifier's. A table without OFFSET has weak labels."""
    manual, automatic = named(header, "MANUAL ID"), named(header, *_KALEIDOSCOPE_IDS)
    offered = [column for column in (manual, automatic) if column is not None]
    chosen = columns.label_column(header, offered, into)
    if chosen is None and not offered:
        raise EarmarkError(
            f"{into.source} is from Kaleidoscope, but has no MANUAL ID, AUTO ID or TOP1MATCH."
        )
    layout = columns.with_others(
        header,
        {
            "recording": named(header, "IN FILE"),
            "folder": named(header, "FOLDER"),
            "channel": named(header, "CHANNEL"),
            "onset": named(header, "OFFSET"),
            "length": named(header, "DURATION"),
            "confidence": named(header, "confidence"),
            "manual": manual if chosen in (None, manual) else None,
            "label": automatic if chosen is None else chosen,
        },
    )
    records = to_records(without_furniture(rows, layout), layout, into)
    fields = records.fields
    fields["recording"] = each(_in_folder, records.field("folder"), fields["recording"])
    records.labels = each(_manual_labels, records.field("manual"), records.labels)
    if "channel" in fields:  # It counts from 0, and Earmark from 1.
        channels = each(lambda c: str(int(c) + 1) if c.isdecimal() else c, fields["channel"])
        records.carried["channel"] = channels
    add_records(records, layout, rows.separator, into)
    into.mark_thresholded()


def _in_folder(folder: str, name: str) -> str:
    folder = folder.replace("\\", "/").strip("/")
    return name if folder in ("", ".") else f"{folder}/{name}"


def _manual_labels(typed: str, automatic: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(str.strip, typed.split(","))) if typed else automatic
