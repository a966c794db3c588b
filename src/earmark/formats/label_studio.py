"""Label Studio's JSON export, in full or as JSON-MIN, and its import format."""

import json
import math
import re
from typing import Any, TextIO
from urllib.parse import quote, unquote

from earmark.events import Events
from earmark.formats.collector import Collector
from earmark.formats.json_table import records
from earmark.names import has_audio_suffix


def recognises(data: Any) -> bool:
    first = data[0] if isinstance(data, list) and data else data
    return isinstance(first, dict) and ("data" in first or "annotation_id" in first)


def read(data: Any, into: Collector) -> None:
    """A task that nobody labelled is not covered. Predictions count in a file with no labels."""
    tasks = data if isinstance(data, list) else [data]
    labelled = any(task.get("annotations") for task in tasks)
    for index, task in enumerate(tasks, 1):
        place, recording = f"task {task.get('id', index)}", _recording(task.get("data", task))
        opinions = task.get("annotations" if labelled else "predictions", [])
        for opinion in opinions if "data" in task else [_from_minimal(task)]:
            if opinion.get("was_cancelled"):
                continue
            into.cover(place, recording)
            who = opinion.get("completed_by")
            who = who.get("email", who.get("id")) if isinstance(who, dict) else who
            for region in opinion["result"]:
                value = region.get("value", {})
                if into.label_column not in (None, region.get("from_name")):
                    continue
                if not into.durations[recording]:
                    into.cover(place, recording, region.get("original_length") or None)
                times = (float(value.get(key, math.nan)) for key in ("start", "end"))
                onset, offset = times
                # A choice within a region describes the region. One outside is a weak label.
                labels = value.get("labels") or value.get("choices", []) * ("start" not in value)
                for label in labels:
                    extra = {"confidence": region.get("score"), "annotator": who}
                    into.add(place, recording, onset, offset, str(label).strip(), extra)


def _from_minimal(task: dict[str, Any]) -> dict[str, Any]:
    result = [
        {"value": region, "from_name": name, "original_length": region.get("original_length")}
        for name, regions in task.items()
        if isinstance(regions, list)
        for region in regions
        if isinstance(region, dict)
    ]
    return {"result": result, "completed_by": task.get("annotator")}


def _recording(data: dict[str, Any]) -> str:
    """The file's name, without what the server put in front of it."""
    texts = [value for value in data.values() if isinstance(value, str)]
    address = data.get("audio") or next((t for t in texts if has_audio_suffix(t)), texts[0])
    address = re.sub(r"^/data/upload/\d+/([0-9a-f]{8}-)?|^/data/local-files/\?d=", "", address)
    return unquote(re.sub(r"^\w+://[^/]*/|\?.*", "", address))


def write(events: Events, file: TextIO) -> None:
    """Tasks for local storage. Detections become predictions, and references annotations."""
    rows, tasks = records(events), []
    for recording, own in events.rows_by_recording().items():
        opinions: dict[Any, list[dict[str, Any]]] = {}
        for row in (rows[i] for i in own):
            weak = row["onset"] is None
            kind = "choices" if weak else "labels"
            times = {} if weak else {"start": row["onset"], "end": row["offset"]}
            region = {
                "from_name": "tag" if weak else "label",
                "to_name": "audio",
                "type": kind,
                "value": times | {kind: [row["event_label"]]},
                "original_length": events.durations[recording],
                "score": row.get("confidence"),
            }
            given = {key: value for key, value in region.items() if value is not None}
            opinions.setdefault(row.get("annotator"), []).append(given)
        results = [
            {"result": result}
            | ({"completed_by": int(who) if who.isdecimal() else who} if who else {})
            for who, result in (opinions or {None: []}).items()
        ]
        address = f"/data/local-files/?d={quote(recording)}"
        key = "annotations" if events.confidence is None else "predictions"
        tasks.append({"data": {"audio": address}, key: results})
    json.dump(tasks, file, ensure_ascii=False, indent=1)
    file.write("\n")
