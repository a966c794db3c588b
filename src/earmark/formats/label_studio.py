"""Label Studio's exports (JSON, JSON-MIN, CSV and TSV), and its import format."""

import base64
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import parse_qs, quote, unquote, urlsplit

from earmark.errors import EarmarkError, some
from earmark.events import Events
from earmark.formats import columns
from earmark.formats.tables import as_mappings, needs_threshold
from earmark.formats.text import UNNAMED, Collector, Rows
from earmark.names import has_audio_suffix

_BOOKKEEPING = frozenset(
    "id annotator annotation_id created_at updated_at lead_time agreement history".split()
)
_LABEL_KEYS = ("labels", "timeserieslabels", "choices", "taxonomy")
_UPLOAD = re.compile(r"(?:^|/)upload/\d+/(?:[0-9a-f]{8}-)?")


@dataclass
class _Annotation:
    """One person's or one model's results for a task."""

    place: str
    recording: str
    annotator: Any
    results: list[dict[str, Any]]


def recognises(data: Any) -> bool:
    tasks = data if isinstance(data, list) else [data]
    return any(isinstance(task, dict) and _is_task(task) for task in tasks)


def _is_task(task: dict[str, Any]) -> bool:
    if "annotation_id" in task:  # Flat, as in JSON-MIN. A plain table has times beside it instead.
        return not any(columns.has_role(key, "onset") for key in task)
    return isinstance(task.get("data"), dict)


def is_header(header: list[str]) -> bool:
    return "annotator" in header and _is_task(dict.fromkeys(header))


def read(data: Any, into: Collector) -> None:
    """A task that nobody labelled is not covered. Predictions count in a file with no labels."""
    tasks = data if isinstance(data, list) else [data]
    if any(isinstance(task.get("data"), dict) for task in tasks):
        _add(list(_from_full(tasks, into)), into)
    else:
        _add(list(_from_flat(tasks, _given_with_tasks(tasks), into)), into)


def read_table(header: list[str], rows: Rows, into: Collector) -> None:
    """The CSV export is JSON-MIN with its columns sorted, and with JSON in its cells."""
    tasks = [
        {name: _parsed(cell) for name, cell in zip(header, cells, strict=False) if cell}
        for _, cells in rows
    ]
    given = _given_with_tasks(tasks) & {
        name for task in tasks if not _is_done(task) for name in task
    }
    controls = {
        name: isinstance(value, str)
        for task in tasks
        for name, value in _controls(task, given).items()
    }
    # Nothing tells a choice from a text that came with the task, such as the site's name.
    if into.label_column is None and len(controls) > 1 and any(controls.values()):
        raise columns.which_labels(controls, into)
    _add(list(_from_flat(tasks, given, into)), into)


def _parsed(cell: str) -> Any:
    return json.loads(cell) if re.match(r'\[\s*[\[{"\]]|\{\s*"', cell) else cell


def _from_full(tasks: list[dict[str, Any]], into: Collector) -> Iterator[_Annotation]:
    kinds = [key for key in ("annotations", "completions") if any(t.get(key) for t in tasks)]
    kind = kinds[0] if kinds else "predictions"
    for index, (task, recording) in enumerate(_named([(t, t["data"]) for t in tasks], into), 1):
        place, meta = f"task {task.get('id', index)}", task.get("meta") or {}
        names = dict(enumerate(meta.get("annotators", ())))
        if kind == "predictions" and "threshold" in meta:
            into.threshold = float(meta["threshold"])
        for position, annotation in enumerate(task.get(kind) or ()):
            # Predictions are exported as their ids unless they were asked for.
            if isinstance(annotation, dict) and not annotation.get("was_cancelled"):
                who = annotation.get("completed_by") or names.get(position)
                who = who.get("email") or who.get("id") if isinstance(who, dict) else who
                yield _Annotation(place, recording, who, annotation["result"])


def _from_flat(
    tasks: list[dict[str, Any]], given: set[str], into: Collector
) -> Iterator[_Annotation]:
    for index, (task, recording) in enumerate(_named([(t, t) for t in tasks], into), 1):
        if not _is_done(task):
            continue
        results = [
            {
                "from_name": name,
                "value": item if isinstance(item, dict) else {"choices": [item]},
                "original_length": item.get("original_length") if isinstance(item, dict) else None,
            }
            for name, value in _controls(task, given).items()
            for item in (value if isinstance(value, list) else [value])
        ]
        yield _Annotation(
            f"task {task.get('id', index)}", recording, task.get("annotator"), results
        )


def _is_done(task: dict[str, Any]) -> bool:
    return task.get("annotation_id") not in (None, "")


def _given_with_tasks(tasks: list[dict[str, Any]]) -> set[str]:
    """JSON-MIN has the keys of a task's data before its id, and the controls after it."""
    given: set[str] = set()
    for task in tasks:
        keys = list(task)
        if not _is_done(task):
            given.update(key for key in keys if task[key])
        elif "id" in task and keys.index("id") < keys.index("annotation_id"):
            given.update(key for key in keys[: keys.index("id")] if isinstance(task[key], str))
    return given


def _controls(task: dict[str, Any], given: set[str]) -> dict[str, Any]:
    apart = _BOOKKEEPING | given | {_audio_key(task)}
    return {
        name: value
        for name, value in task.items()
        if name not in apart and not name.startswith("_") and isinstance(value, str | list | dict)
    }


def _add(annotations: list[_Annotation], into: Collector) -> None:
    results = [result for annotation in annotations for result in annotation.results]
    chosen = into.choose(str(r.get("from_name", "")) for r in results if _labels(r) is not None)
    if not annotations:
        raise EarmarkError(f"{into.source} has Label Studio's tasks, but none is annotated.")
    if results and not into.choices:
        kinds = dict.fromkeys(result.get("type", result.get("from_name")) for result in results)
        raise EarmarkError(f"{into.source} has no labels or choices, only {some(kinds)}.")
    for annotation in annotations:
        place, recording = annotation.place, annotation.recording
        into.cover(place, recording)
        into.heard_by(recording, annotation.annotator)
        kept = [r for r in annotation.results if chosen in (None, str(r.get("from_name", "")))]
        labelled = {_span(r) for r in kept if r.get("value", {}).get("labels")}
        for result in kept:
            if not into.durations[recording]:
                into.cover(place, recording, result.get("original_length") or None)
            span = _span(result)
            if span and span in labelled and "labels" not in result["value"]:
                continue  # A choice within a labelled region describes that region.
            onset, offset = span or (math.nan, math.nan)
            extra = {"confidence": result.get("score"), "annotator": annotation.annotator}
            for label in _labels(result) or ():
                into.add(place, recording, onset, offset, label, extra)


def _span(result: dict[str, Any]) -> tuple[float, float] | None:
    value = result.get("value", {})
    return (float(value["start"]), float(value["end"])) if "start" in value else None


def _labels(result: dict[str, Any]) -> list[str] | None:
    """None for a result of another kind, such as a rating. Of a taxonomy, the leaves."""
    value = result.get("value", {})
    key = next((key for key in _LABEL_KEYS if key in value), None)
    if key is None:
        return None
    texts = [str(item[-1] if isinstance(item, list) else item).strip() for item in value[key]]
    labels = list(filter(None, texts))
    return labels or ([UNNAMED] if "start" in value and key == "labels" else [])


def _named(
    tasks: list[tuple[dict[str, Any], dict[str, Any]]], into: Collector
) -> Iterator[tuple[dict[str, Any], str]]:
    """Each task with the name of the recording in its data."""
    seen: dict[str, str] = {}
    for task, data in tasks:
        stored = _stored_path(data[_audio_key(data)])
        name = _UPLOAD.split(stored)[-1]
        if seen.setdefault(name, stored) != stored:
            raise EarmarkError(
                f"{into.source}: {seen[name]!r} and {stored!r} are two uploads called {name!r}. "
                "Give the recordings names of their own, here and on disk."
            )
        yield task, name


def _audio_key(data: dict[str, Any]) -> str:
    texts = {key: value for key, value in data.items() if isinstance(value, str) and value}
    if "audio" in texts:
        return "audio"
    sounds = (key for key, text in texts.items() if has_audio_suffix(_stored_path(text)))
    return next(sounds, None) or next(key for key in texts if key not in _BOOKKEEPING)


def _stored_path(address: str) -> str:
    """The file's path in its storage, without what the server puts around it."""
    if not re.match(r"\w+://|/", address):
        return unquote(address.partition("?")[0])
    url = urlsplit(address, allow_fragments=False)
    query = parse_qs(url.query.replace("+", "%2B"))
    if "fileuri" in query:
        return _stored_path(base64.urlsafe_b64decode(query["fileuri"][0] + "==").decode())
    for key in ("d", "filepath"):
        if key in query:
            return query[key][0]
    return unquote(url.path.removeprefix("/") if url.netloc else url.path)


def write(events: Events, file: TextIO, audio: Mapping[str, Path]) -> None:
    """Tasks for local storage. Detections become predictions, and references annotations."""
    rows, tasks = as_mappings(events), []
    are_suggestions = events.verdict is not None and "unsure" in events.verdict
    kind = "annotations" if events.confidence is None and not are_suggestions else "predictions"
    for recording, indices in events.rows_by_recording().items():
        results: dict[str, list[dict[str, Any]]] = {
            who: [] for who in events.annotators.get(recording, ())
        }
        for row in (rows[index] for index in indices):
            region = _region(row, events.durations[recording])
            results.setdefault(str(row.get("annotator") or ""), []).append(region)
        results = results or {"": []}
        task: dict[str, Any] = {
            "data": {"audio": _address(recording, audio.get(recording))},
            kind: [{"result": regions} | _member(who) for who, regions in results.items()],
        }
        meta: dict[str, Any] = {"threshold": events.threshold} if needs_threshold(events) else {}
        if any(who and not _member(who) for who in results):
            meta["annotators"] = list(results)
        tasks.append(task | {"meta": meta} if meta else task)
    json.dump(tasks, file, ensure_ascii=False, indent=1)
    file.write("\n")


def _region(row: dict[str, Any], duration: float | None) -> dict[str, Any]:
    is_weak = row["onset"] is None
    kind = "choices" if is_weak else "labels"
    times = {} if is_weak else {"start": row["onset"], "end": row["offset"]}
    region = {
        "from_name": "tag" if is_weak else "label",
        "to_name": "audio",
        "type": kind,
        "value": times | {kind: [row["event_label"]]},
        "original_length": duration,
        "score": row.get("confidence"),
    }
    return {key: value for key, value in region.items() if value is not None}


def _member(annotator: str) -> dict[str, Any]:
    """The server knows people only by their number or their e-mail address."""
    if re.fullmatch(r"[1-9][0-9]{0,8}", annotator):
        return {"completed_by": int(annotator)}
    is_address = re.fullmatch(r"[^@\s/]+@[^@\s/]+\.\w+", annotator)
    return {"completed_by": {"email": annotator}} if is_address else {}


def _address(recording: str, sound: Path | None) -> str:
    if not has_audio_suffix(recording):
        if sound is None:
            raise EarmarkError(
                f"Label Studio needs the whole name of the audio file, and {recording!r} has no "
                "extension. Give the folder of recordings with --audio."
            )
        recording = recording.removesuffix(sound.suffix) + sound.suffix
    return f"/data/local-files/?d={quote(recording, errors='surrogateescape')}"
