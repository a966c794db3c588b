"""JAMS, as Scaper and the tagging namespaces write it."""

from typing import Any

from earmark.formats.collector import Collector


def read(data: dict[str, Any], into: Collector) -> None:
    into.cover("file_metadata", into.name, data["file_metadata"].get("duration"))
    for index, annotation in enumerate(data["annotations"], 1):
        if into.label_column not in (None, annotation["namespace"]):
            continue
        annotator = annotation.get("annotation_metadata", {}).get("annotator") or {}
        for number, item in enumerate(annotation["data"], 1):
            label, onset = item["value"], float(item["time"])
            extra = {"annotator": annotator.get("name"), "confidence": item.get("confidence")}
            if isinstance(label, dict):  # Scaper's, whose confidence is always 1.
                if label.get("role") == "background":
                    continue
                label, extra = label["label"], {}
            offset = round(onset + float(item["duration"]), 9)
            place = f"annotation {index}, item {number}"
            into.add(place, into.name, onset, offset, str(label).strip(), extra)
