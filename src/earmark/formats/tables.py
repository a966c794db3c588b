"""Plain tables of events, such as DCASE's, AudioSet's and people's own, and Earmark's JSON."""

import csv
import io
import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import lru_cache, partial
from itertools import batched, chain, islice
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from earmark.errors import EarmarkError, EarmarkWarning
from earmark.events import NO_THRESHOLD, USUAL_THRESHOLD, Events, format_seconds, format_value
from earmark.formats import columns
from earmark.formats.columns import Layout
from earmark.formats.records import (
    Records,
    add_records,
    each,
    peek,
    to_records,
    with_verdicts,
    without_furniture,
)
from earmark.formats.text import (
    SAMPLE_ROWS,
    UNNAMED,
    Collector,
    Row,
    Rows,
    cell_at,
    lines,
    number,
    protected,
    unprotected,
)
from earmark.names import without_audio_suffix

if TYPE_CHECKING:
    import pandas

_LISTENED = re.compile(r'\s*\{[^\n]*"event"\s*:\s*"(open|close)"')


# Plain tables of events: DCASE's, DESED's, AudioSet's and people's own.


def read(table: Rows, into: Collector) -> None:
    first, separator = table.first(), table.separator
    rows: Iterable[Row]
    if (at := columns.header_row(first)) is not None:
        header, rows = _one_class_a_row(first[at][1], table.after(at + 1), into)
        layout = columns.from_header(header, into)
    else:
        try:
            layout, rows = columns.from_content(table)
        except EarmarkError as error:
            raise EarmarkError(f"{into.source}: {error}") from None
    last = max([*layout.columns.values(), *layout.others.values(), 0])
    if separator == " " and layout.columns.get("label") == last:
        rows = ((line, [*cells[:last], " ".join(cells[last:]).strip()]) for line, cells in rows)
    if separator != "\t" and "'" in table.text:
        rows = ((line, list(map(unprotected, cells))) for line, cells in rows)
    first, rows = peek(rows, SAMPLE_ROWS)
    kept, rows = peek(without_furniture(rows, layout), 1)
    if not kept and (event := columns.first_event(first)) is not None:
        into.complain(
            f"line {first[event][0]}", "every row is a comment or a total, so none is an event."
        )
    _add(to_records(rows, layout, into), layout, separator, into)


def read_mappings(mappings: list[dict[str, Any]], into: Collector) -> None:
    """Rows that are already split, each a mapping from column names to values."""
    header = list(dict.fromkeys(key for mapping in mappings for key in mapping))
    if not header:
        return
    cells = ([_as_cell(mapping.get(key)) for key in header] for mapping in mappings)
    _read_split(list(map(str, header)), enumerate(cells, 1), into)


def _read_split(header: list[str], rows: Iterable[Row], into: Collector) -> None:
    header, rows = _one_class_a_row(header, rows, into)
    layout = columns.from_header(header, into)
    if not {"recording", "onset"} & set(layout.columns):
        raise EarmarkError(f"{into.source}: there is no filename column, and no onset column.")
    layout.blanks = frozenset()  # These sources have a real value for "none".
    _add(to_records(rows, layout, into, "row"), layout, ";", into)


def _one_class_a_row(
    header: list[str], rows: Iterable[Row], into: Collector
) -> tuple[list[str], Iterable[Row]]:
    """DCASE's few-shot tables have a column for each class, with POS, NEG or UNK in it.

    They become tables like AudioSet's, with a column `present`. Any other is returned as it is.
    """
    if [name.lower() for name in header[:3]] != ["audiofilename", "starttime", "endtime"]:
        return header, rows
    rows = list(rows)
    answers = {cell.upper() for _, cells in rows for cell in cells[3:]}
    is_few_shot = header[3:] == ["Q"] or not answers.isdisjoint(["POS", "NEG", "UNK"])
    if not is_few_shot or any(columns.has_role(n, "verdict", "present") for n in header):
        return header, rows
    chosen = into.choose(header[3:])
    # Q is the one class that is asked for. Systems' answers give it no name.
    classes = {
        column: UNNAMED if name == "Q" else name
        for column, name in enumerate(header[3:], 3)
        if name and chosen in (None, name)
    }
    return [*header[:3], chosen or "event_label", "present"], [
        (line, [*cells[:3], label, cells[column]])
        for line, cells in rows
        for column, label in classes.items()
        if cell_at(cells, column) and cells != header
    ]


def _as_cell(value: Any) -> str:
    is_nan = isinstance(value, float) and math.isnan(value)
    return "" if value is None or is_nan or type(value).__name__ == "NAType" else str(value)


def from_frame(frame: pandas.DataFrame) -> Events:
    into = Collector(
        "The data frame",
        "audio",
        durations=dict(frame.attrs.get("durations", {})),
        reviewed={name: list(spans) for name, spans in frame.attrs.get("reviewed", {}).items()},
        whole=set(frame.attrs.get("whole", ())),
        annotators={n: dict.fromkeys(p) for n, p in frame.attrs.get("annotators", {}).items()},
        threshold=frame.attrs.get("threshold"),
    )
    if len(frame):
        cells = (list(map(_as_cell, row)) for row in frame.itertuples(index=False, name=None))
        _read_split(list(map(str, frame.columns)), enumerate(cells, 1), into)
    return into.events()


def _add(records: Records, layout: Layout, separator: str, into: Collector) -> None:
    if not layout.header and "onset" in layout.columns:
        _to_clips_of_videos(records, layout)
    if "present" in layout.columns:
        records = _drop_absences(records, layout, into)
    add_records(records, layout, separator, into)


def _to_clips_of_videos(records: Records, layout: Layout) -> None:
    """The times in AudioSet's lists and DCASE 2017's weak labels say where a clip was cut."""
    if "labels" not in layout.columns and not _repeat_their_times(records):
        return
    times = records.fields.pop("onset"), records.fields.pop("offset")
    if "labels" in layout.columns:
        records.fields["recording"] = each(_clip_name, records.field("recording"), *times)


def _clip_name(video: str, *times: str) -> str:
    onset, offset = map(number, times)
    return video if onset is None or offset is None else f"{video}_{onset:.3f}_{offset:.3f}.wav"


def _repeat_their_times(records: Records) -> bool:
    """Whether each recording's name ends in the times of its row, not all of which are zero."""
    is_late = False
    for name, *cells in zip(*map(records.field, ("recording", "onset", "offset")), strict=True):
        times = list(map(number, cells))
        if list(map(number, without_audio_suffix(name).split("_")[-2:])) != times:
            return False
        is_late = is_late or bool(times[0])
    return is_late


def _drop_absences(records: Records, layout: Layout, into: Collector) -> Records:
    """A column `present` holds verdicts on recordings that were labelled from end to end.

    A no says nothing there that a missing row does not, so only a doubt needs its verdict kept.
    """
    if "verdict" in layout.columns:
        raise EarmarkError(f"{into.source} has the columns present and verdict. Rename one.")
    records = with_verdicts(records, "present", into)
    verdicts = records.fields["verdict"]
    into.labels = tuple(dict.fromkeys(chain(into.labels, *records.labels[verdicts == "no"])))
    records.clear(verdicts == "no")
    if (verdicts == "unsure").any():
        into.has_verdicts = True
        into.whole |= set(records.fields.get("recording", [into.name]))
    return records


def with_reviewed_rows(events: Events) -> Events:
    """For a table, in which only the column of verdicts can say what was reviewed.

    Each stretch gets a row without a label, and a recording that is whole one without times. The
    result is only fit to be written.
    """
    if events.verdict is None and events.reviewed.keys().isdisjoint(events.durations):
        return events
    rows = [
        (name, onset, offset, "")
        for name in events.durations
        for onset, offset in events.reviewed.get(name, [(math.nan, math.nan)])
    ]
    verdicts = ["yes"] * len(events) if events.verdict is None else events.verdict.tolist()
    extra = {name: column for name, column in events.extra.items() if name != "verdict"}
    table = Events.concatenate([replace(events, extra=extra), Events.from_rows(rows)])
    column = np.array(verdicts + ["reviewed"] * len(rows), object)
    return replace(table, extra={**table.extra, "_verdict": column}, threshold=events.threshold)


def further_columns(events: Events) -> dict[str, list[Any]]:
    """Those after the label, and any that is needed for a fact which would else be lost."""
    further = {name: column.tolist() for name, column in list(events.columns.items())[4:]}
    if "_verdict" in events.extra:
        further["verdict"] = events.extra["_verdict"].tolist()
    if events.annotators:
        further.setdefault("annotator", [""] * len(events))
    if needs_threshold(events):
        further["threshold"] = [events.threshold] * len(events)
    return further


def needs_threshold(events: Events) -> bool:
    """Whether a reader who was not told the threshold could leave events out."""
    stated = events.threshold if events.is_thresholded else None
    return stated is not None and stated <= USUAL_THRESHOLD and events.confidence is not None


def silent_annotators(events: Events, recording: str, rows: list[int]) -> list[str]:
    """Those who need a row without an event. An empty recording needs one in any case."""
    spoke = set(events.extra["annotator"][rows]) if "annotator" in events.extra else set()
    silent = [who for who in events.annotators.get(recording, ()) if who not in spoke]
    return silent if silent or rows else [""]


def write(events: Events, file: TextIO, separator: str = "\t", header: bool = True) -> None:
    """The DCASE table. A recording without events gets a row with only its name."""
    events = with_reviewed_rows(events)
    text = lru_cache(4096)(partial(_written, separator))
    by_recording = events.rows_by_recording()
    order = np.fromiter(chain.from_iterable(by_recording.values()), int)
    table: dict[str, Iterable[str]] = {
        "filename": map(text, events.recording[order]),
        "onset": map(format_seconds, events.onset[order].tolist()),
        "offset": map(format_seconds, events.offset[order].tolist()),
        "event_label": map(text, events.label[order]),
    }
    for name, column in further_columns(events).items():
        values = map(column.__getitem__, order)
        table[name] = (format_value(v) if isinstance(v, float) else text(str(v)) for v in values)
    cells = zip(*table.values(), strict=True)
    if header:
        _write_rows([map(text, table)], separator, file)
    for recording, rows in by_recording.items():
        _write_rows(islice(cells, len(rows)), separator, file)
        for who in silent_annotators(events, recording, rows):
            given = {"filename": text(recording), "annotator": text(who)}
            _write_rows([[given.get(name, "") for name in table]], separator, file)


def _written(separator: str, text: str) -> str:
    """A cell with the quotation marks that it needs. Names repeat, so each is quoted only once."""
    cell = protected(text) if separator == "," else text
    csv.writer(row := io.StringIO(), delimiter=separator, lineterminator="\n").writerow([cell, ""])
    return row.getvalue().removesuffix(f"{separator}\n")


def _write_rows(rows: Iterable[Iterable[str]], separator: str, file: TextIO) -> None:
    for part in batched(map(separator.join, rows), 1000, strict=False):
        file.write("\n".join(part) + "\n")


# Earmark's own JSON: the table that keeps every fact, and the lines that `listen` prints.


def as_mappings(events: Events) -> list[dict[str, Any]]:
    table = {name: column.tolist() for name, column in events.columns.items()}
    return [
        dict(zip(table, map(_without_nan, row), strict=True))
        for row in zip(*table.values(), strict=True)
    ]


def _without_nan(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


def read_json(data: dict[str, Any], into: Collector) -> None:
    into.labels = tuple(map(str, data.get("labels", ())))
    for recording, seconds in data.get("durations", {}).items():
        into.cover("durations", recording, seconds)
    for recording, spans in data.get("reviewed", {}).items():
        into.reviewed[recording] = [(float(onset), float(offset)) for onset, offset in spans]
    into.has_verdicts = "whole" in data and not data["events"]
    into.whole = set(map(str, data.get("whole", ())))
    for recording, people in data.get("annotators", {}).items():
        for annotator in people:
            into.heard_by(recording, annotator)
    if (threshold := data.get("threshold")) is not None:
        into.threshold = NO_THRESHOLD if threshold == "none" else float(threshold)
    read_mappings(data["events"], into)


def write_json(events: Events, file: TextIO) -> None:
    data: dict[str, Any] = {
        "events": as_mappings(events),
        "durations": events.durations,
        "labels": events.labels,
    }
    for key, facts in (("reviewed", events.reviewed), ("annotators", events.annotators)):
        if covered := {name: facts[name] for name in events.durations if name in facts}:
            data[key] = covered
    if events.verdict is not None:
        data["whole"] = [name for name in events.durations if name not in events.reviewed]
    if events.threshold is not None:
        data["threshold"] = events.threshold if events.is_thresholded else "none"
    json.dump(data, file, ensure_ascii=False, indent=1)
    file.write("\n")


def is_listened(head: str) -> bool:
    return bool(_LISTENED.match(head))


def read_listened(text: str, into: Collector) -> None:
    """Where `listen` began again or its stream came back, another recording begins."""
    changes = [(n, json.loads(line)) for n, line in enumerate(lines(text), 1) if line.strip()]
    if any(change.get("events", 1) > 1 for _, change in changes):
        text = f"{into.source} lists bouts. Each counts as one event, with the pauses in it."
        warnings.warn(EarmarkWarning(text), stacklevel=1)
    runs = defaultdict(list)
    for line, change in changes:
        runs[change.get("since")].append((line, change))
    for since, run in runs.items():
        if since and len(runs) > 1:
            _read_run(run, f"{into.name}/{since}", since, into)
            continue
        if since:  # The only run keeps its seconds, which count from where `listen` began.
            _, first = run[0]
            began = datetime.fromisoformat(first["start"]) - timedelta(seconds=first["onset"])
            since = began.isoformat()
        _read_run(run, into.name, since, into)
    into.mark_thresholded()


def _read_run(
    changes: list[tuple[int, dict[str, Any]]], name: str, since: str | None, into: Collector
) -> None:
    """An event that never closed, because the listener was killed, lasts while it is known to."""
    latest: dict[str, tuple[int, dict[str, Any]]] = {}  # By label, the line that opened it.
    events, heard = [], 0.0
    for line, change in changes:
        if change.get("heard", heard) < heard:
            into.complain(
                f"line {line}", "the clock starts again. Give each run a file of its own."
            )
        heard = change.get("heard", heard)
        latest.pop(change["label"], None)
        if change["event"] == "open":
            latest[change["label"]] = line, change
        else:
            events.append((line, change))
    for line, change in [*events, *latest.values()]:
        onset = float(change["onset"])
        offset = float(change["offset"]) if change["event"] == "close" else max(onset, heard)
        if since:  # The clock allows for gaps and drift before the event.
            passed = datetime.fromisoformat(change["start"]) - datetime.fromisoformat(since)
            shift = max(0, passed.total_seconds()) - onset
            if abs(shift) > 0.001:  # Clock times are rounded to that.
                onset, offset = abs(round(onset + shift, 6)), round(offset + shift, 6)
        extra = {"confidence": change.get("confidence"), "_since": since}
        into.add(f"line {line}", name, onset, offset, str(change["label"]), extra)
