"""Earmark's JSON: the one format that keeps durations and the labels that were looked for."""

import json
from typing import Any, TextIO

from earmark.events import Events
from earmark.formats.collector import Collector
from earmark.formats.event_table import read_records


def records(events: Events) -> list[dict[str, Any]]:
    table = {name: column.tolist() for name, column in events.columns.items()}
    return [
        {name: value if value == value else None for name, value in zip(table, row, strict=True)}
        for row in zip(*table.values(), strict=True)
    ]


def read(data: dict[str, Any], into: Collector) -> None:
    into.labels = tuple(map(str, data.get("labels", ())))
    for recording, seconds in data.get("durations", {}).items():
        into.cover("durations", recording, seconds)
    for recording, spans in data.get("reviewed", {}).items():
        into.reviewed[recording] = [(float(onset), float(offset)) for onset, offset in spans]
    read_records(data["events"], into)


def write(events: Events, file: TextIO) -> None:
    data: dict[str, Any] = {
        "events": records(events),
        "durations": events.durations,
        "labels": events.labels,
    }
    if reviewed := {n: events.reviewed[n] for n in events.durations if n in events.reviewed}:
        data["reviewed"] = reviewed
    json.dump(data, file, ensure_ascii=False, indent=1)
    file.write("\n")
