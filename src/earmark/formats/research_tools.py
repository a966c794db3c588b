"""The tools of speech and music research: Praat, ELAN, RTTM, JAMS and Sonic Visualiser."""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from earmark.errors import EarmarkError, some
from earmark.formats import columns
from earmark.formats.columns import Layout, named
from earmark.formats.records import add_records, to_records, without_furniture
from earmark.formats.text import UNNAMED, Collector, Row, Rows, cell_at, is_number, lines, number
from earmark.names import folded, has_audio_suffix, without_audio_suffix

_PRAAT_TOKEN = re.compile(r'"((?:[^"]|"")*+)"|![^\n]*|(?<![^\s=])(-?[\d.][\d.eE+-]*+)(?!\S)')
_ELAN_TIME_HEADER = re.compile(r".+ - (hh:mm:ss\.ms|ss\.msec|msec|hh:mm:ss:ff.*|PAL.*|NTSC.*)")
_ELAN_CLOCK = re.compile(r"\d\d:\d\d:\d\d\.\d{3}")
_RTTM_SOUNDS = ("SPEAKER", "NON-SPEECH", "NON-LEX")
_RTTM_LINE = re.compile(
    r"(SPEAKER|SPKR-INFO|NON-SPEECH|NON-LEX|LEXEME|NOSCORE|NO_RT_METADATA|SEGMENT|SU|A/P|CB|IP|"
    r"EDIT|FILLER)(\s+\S+){7,9}"
)
_JAMS_LABELS = ("tag_", "segment_", "scaper", "sound_event")
_SONIC_HEADER = re.compile(
    r"(TIME|FRAME)(,VALUE(,DURATION(,LEVEL)?)?|,HEIGHT)?,LABEL|"
    r"START(FRAME)?,END(FRAME)?,EXTENT START,EXTENT END,LABEL"
)
_SONIC_TIME = re.compile(r"\d+\.\d{9}")


# Labels in tiers, from the tools of speech research: Praat's TextGrid, ELAN and NIST's RTTM.


def read_textgrid(text: str, into: Collector) -> None:
    """Each labelled interval or point is an event.

    The long form and the short one hold the same strings and numbers in the same order.
    """
    tokens = (
        match[1].replace('""', '"') if match[2] is None else float(match[2])
        for match in _PRAAT_TOKEN.finditer(text)
        if match.lastindex
    )
    _, _, _, end, tier_count = (next(tokens) for _ in range(5))
    into.cover("header", into.name, float(end))
    tiers: dict[str, list[tuple[int, float, float, str]]] = {}
    for _ in range(int(tier_count)):
        kind, tier, _, _, count = (next(tokens) for _ in range(5))
        items = tiers.setdefault(str(tier), [])
        for index in range(1, int(count) + 1):
            onset = float(next(tokens))
            offset = float(next(tokens)) if kind == "IntervalTier" else onset
            if not isinstance(label := next(tokens), str):
                raise ValueError(f"item {index} of tier {tier!r} has no text")
            if label.strip():
                items.append((index, onset, offset, label.strip()))
    chosen = into.choose(tiers)
    for tier in tiers if chosen is None else [chosen]:
        for index, onset, offset, label in tiers[tier]:
            into.add(
                f"tier {tier!r}, item {index}", into.name, onset, offset, label, {"tier": tier}
            )


def read_eaf(document: Element, into: Collector) -> None:
    """ELAN's own file. An annotation without text is named after its tier."""
    recording, origin = _eaf_recording(document, into)
    into.cover("header", recording)
    slots = {
        slot.attrib["TIME_SLOT_ID"]: (int(milliseconds) + origin) / 1000
        for slot in document.iter("TIME_SLOT")
        if (milliseconds := slot.get("TIME_VALUE"))
    }
    annotations = {
        item.attrib["ANNOTATION_ID"]: item for item in document.iterfind(".//ANNOTATION/*")
    }
    tiers = {tier.attrib["TIER_ID"]: tier for tier in document.iter("TIER")}
    chosen = into.choose(tiers)
    for name in tiers if chosen is None else [chosen]:
        for item in tiers[name].iterfind("ANNOTATION/*"):
            place, timed = f"tier {name!r}, annotation {item.get('ANNOTATION_ID')}", item
            for _ in tiers:  # An annotation of another has that one's times, some tiers up.
                if "ANNOTATION_REF" in timed.attrib:
                    timed = annotations[timed.attrib["ANNOTATION_REF"]]
            onset, offset = (slots.get(timed.attrib[f"TIME_SLOT_REF{end}"]) for end in "12")
            if onset is None or offset is None:
                into.complain(place, "it is not aligned. Align it, or choose another tier.")
                continue
            label = item.findtext("ANNOTATION_VALUE", "").strip() or name
            into.add(place, recording, onset, offset, label, {"tier": name})


def _eaf_recording(document: Element, into: Collector) -> tuple[str, int]:
    """The linked sound, or else video, and how many milliseconds into it ELAN's times begin."""
    media = sorted(
        document.iter("MEDIA_DESCRIPTOR"),
        key=lambda medium: not medium.get("MIME_TYPE", "").startswith("audio"),
    )
    if not media:
        return into.name, 0
    path, origin = unquote(media[0].get("MEDIA_URL", "")), int(media[0].get("TIME_ORIGIN", 0))
    stem = without_audio_suffix(path.rpartition("/")[2])
    if not stem or folded(stem) == folded(into.name.rpartition("/")[2]):
        return into.name, origin
    return into.named_by_path(path), origin


def is_elan_header(header: list[str]) -> bool:
    return bool(_ELAN_TIME_HEADER.fullmatch(header[0]))


def read_elan_columns(header: list[str], rows: Rows, into: Collector) -> None:
    """ELAN's export with a column for each tier."""
    formats = [match[1] for name in header if (match := _ELAN_TIME_HEADER.fullmatch(name))]
    each = len(set(formats))  # Begin, end and duration each come in every format that was ticked.
    if len(formats) < 2 * each:
        raise EarmarkError(f"{into.source} is from ELAN, but lacks the begin or the end times.")
    file = named(header, "File")
    apart = (file, named(header, "File path"))
    tiers = {name: c for c, name in enumerate(header) if c >= len(formats) and c not in apart}
    chosen = into.choose(name for name in tiers if name)
    if file is None:
        into.cover("header", into.name)
    for line, cells in rows:
        recording = cell_at(cells, file).removesuffix(".eaf") or into.name
        times = _elan_times([cell_at(cells, 0), cell_at(cells, each)], line, into)
        labels = {t: cell_at(cells, tiers[t]) for t in (tiers if chosen is None else [chosen])}
        if chosen is None and not any(labels.values()):
            into.complain(f"line {line}", "the annotation has no text. Give it one, or delete it.")
        for tier, label in labels.items():
            if label and times:
                into.add(f"line {line}", recording, *times, label, {"tier": tier})


def is_elan_export(rows: list[Row]) -> bool:
    """Its usual export has no header: a tier, a participant, times, and the annotation."""
    sample = [cells for _, cells in _elan_rows(rows)]
    if not sample or any(has_audio_suffix(cell) for cells in sample for cell in cells[:2]):
        return False
    layouts = [_elan_layout(cells) for cells in sample]
    if None in layouts:
        return False
    return all(
        (first == 2 and not cells[1]) or count > 2 or _ELAN_CLOCK.fullmatch(cells[first])
        for cells, (first, count, _) in zip(sample, filter(None, layouts), strict=True)
    ) and any(first == 2 or count > 2 for first, count, _ in filter(None, layouts))


def _elan_rows(rows: Iterable[Row]) -> list[Row]:
    """Without the lines that name the media."""
    return [row for row in rows if any(row[1][1:]) or not row[1][0].startswith("#")]


def _elan_layout(cells: list[str]) -> tuple[int, int, int] | None:
    """Where the times begin, how many they are, and how many formats each is given in."""
    first = 1 if is_number(cell_at(cells, 1)) else 2
    times = list(takewhile(is_number, cells[first : first + 9]))
    if len(times) < 2 or is_number(cells[0]):
        return None
    seconds = list(map(_elan_seconds, times))
    each = 1
    while 2 * (each + 1) <= len(times) and _is_another_format(times, seconds, each):
        each += 1
    duration = seconds[each] - seconds[0]
    has_duration = len(times) >= 3 * each and abs(seconds[2 * each] - duration) < 0.0015
    return first, each * (3 if has_duration else 2), each


def _is_another_format(times: list[str], seconds: list[float], column: int) -> bool:
    """Whether a cell gives the first time again, written in a way that none before it is."""
    ways = {(":" in time, time.isdigit()) for time in times[: column + 1]}
    return len(ways) == column + 1 and abs(seconds[column] - seconds[0]) < 0.0005


def read_elan_export(rows: Iterable[Row], into: Collector) -> None:
    rows = _elan_rows(rows)
    chosen = into.choose(cells[0] for _, cells in rows)
    for line, cells in rows:
        if (layout := _elan_layout(cells)) is None:
            into.complain(f"line {line}", "this row of ELAN's export has no begin and end time.")
            continue
        first, count, each = layout
        tier, label, file = cells[0], *(cell_at(cells, first + count + i) for i in range(2))
        recording = file.removesuffix(".eaf") if file.endswith(".eaf") else into.name
        into.cover(f"line {line}", recording)
        times = _elan_times([cells[first], cells[first + each]], line, into)
        if times and chosen in (None, tier):
            extra = {"tier": tier, "participant": cells[1] if first == 2 else ""}
            into.add(f"line {line}", recording, *times, label or tier, extra)


def _elan_times(cells: list[str], line: int, into: Collector) -> tuple[float, float] | None:
    if not all(map(is_number, cells)):
        into.complain(
            f"line {line}",
            f"{cells[0]!r:.40} to {cells[1]!r:.40} are not times. In ELAN, export them as ss.msec.",
        )
        return None
    is_milliseconds = all(map(str.isdigit, cells))
    onset, offset = ((number(cell) or 0) / (1000 if is_milliseconds else 1) for cell in cells)
    return onset, offset


def _elan_seconds(cell: str) -> float:
    """ELAN writes seconds with decimals, and milliseconds without."""
    return (number(cell) or 0) / (1000 if cell.isdigit() else 1)


def is_rttm(text: str) -> bool:
    said = (line for line in map(str.strip, lines(text)) if line and not line.startswith(";;"))
    return bool(_RTTM_LINE.fullmatch(next(said, "")))


def read_rttm(text: str, into: Collector) -> None:
    """Who speaks when, and the sounds that are not words. `label_column` picks another type."""
    rows = [
        (f"line {index}", [field if field != "<NA>" else "" for field in line.split()])
        for index, line in enumerate(lines(text), 1)
        if line.strip() and not line.lstrip().startswith(";;")
    ]
    chosen = into.choose(fields[0] for _, fields in rows if fields[0] != "SPKR-INFO")
    wanted = _RTTM_SOUNDS if chosen is None else [chosen]
    if into.choices and set(wanted).isdisjoint(into.choices):
        raise EarmarkError(
            f"{into.source} has no speakers or sounds. Choose a type of line with --label-column."
        )
    for place, fields in rows:
        if not 8 <= len(fields) <= 10:
            into.complain(place, f"an RTTM line has 9 or 10 fields, and this has {len(fields)}.")
            continue
        kind, recording, channel, start, length, word, subtype, speaker = fields[:8]
        into.cover(place, recording)
        if kind not in wanted:
            continue
        times = [time.rstrip("*") for time in (start, length)]
        if not all(map(is_number, times)):
            into.complain(
                place, f"the start is {start!r} and the duration {length!r}. Give seconds."
            )
            continue
        onset, seconds = (number(time) or 0.0 for time in times)
        label = (speaker if kind == "SPEAKER" else word or subtype) or kind.lower()
        extra = {"channel": channel, "confidence": number(cell_at(fields, 8))}
        into.add(place, recording, onset, round(onset + seconds, 9), label, extra)


# Labels from the tools of music research: JAMS, which Scaper writes too, and Sonic Visualiser.


def read_jams(data: dict[str, Any], into: Collector) -> None:
    """Tags, segments and Scaper's events. Beats, pitches and chords are left out unless chosen."""
    into.cover("file_metadata", into.name, data["file_metadata"].get("duration"))
    namespaces = [annotation["namespace"] for annotation in data["annotations"]]
    chosen = into.choose(namespaces)
    wanted = [name for name in namespaces if name.startswith(_JAMS_LABELS)]
    if chosen is not None:
        wanted = [chosen]
    elif namespaces and not wanted:
        raise EarmarkError(
            f"{into.source} has no tags or segments, only {some(into.choices)}. "
            "To read one of those as events, choose it with --label-column."
        )
    for index, annotation in enumerate(data["annotations"], 1):
        if annotation["namespace"] not in wanted:
            continue
        annotator = (annotation.get("annotation_metadata", {}).get("annotator") or {}).get("name")
        into.heard_by(into.name, annotator)
        for count, item in enumerate(_observations(annotation["data"]), 1):
            label, confidence = item["value"], item.get("confidence")
            is_rated = isinstance(confidence, int | float)
            extra = {"annotator": annotator, "confidence": confidence if is_rated else None}
            if isinstance(label, dict):  # Scaper's, whose confidence is always 1.
                if label.get("role") == "background":
                    continue
                label, extra = label["label"], {}
            text = "" if label is None else str(label).strip()
            onset = float(item["time"])
            offset = round(onset + float(item["duration"]), 9)
            place = f"annotation {index}, item {count}"
            into.add(place, into.name, onset, offset, text or annotation["namespace"], extra)


def _observations(data: Any) -> list[dict[str, Any]]:
    """JAMS stores them as a list, or as one list for each key."""
    if isinstance(data, dict):
        return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    return data


def is_sonic_header(header: list[str]) -> bool:
    return bool(_SONIC_HEADER.fullmatch(",".join(header).rstrip(",")))


def sonic_header_of(rows: list[Row]) -> list[str] | None:
    """The header that an export of Sonic Visualiser would have. Its times have nine decimals."""
    sample = [cells for _, cells in rows]

    def are_times(*indices: int) -> bool:
        return all(_SONIC_TIME.fullmatch(cell_at(cells, i)) for cells in sample for i in indices)

    def are_numbers(*indices: int) -> bool:
        return all(is_number(cell_at(cells, i)) for cells in sample for i in indices)

    if not sample or not are_times(0):
        return None
    if are_times(1):
        is_boxes = are_numbers(2, 3)
        return ["START", "END", "EXTENT START", "EXTENT END", "LABEL"] if is_boxes else None
    if are_times(2):
        has_level = are_numbers(3) and any(cell_at(cells, 4) for cells in sample)
        return ["TIME", "VALUE", "DURATION", *(["LEVEL"] if has_level else []), "LABEL"]
    has_value = are_numbers(1) and any(cell_at(cells, 2) for cells in sample)
    return ["TIME", "VALUE", "LABEL"] if has_value else ["TIME", "LABEL"]


def read_sonic(header: list[str], rows: Rows, into: Collector) -> None:
    """Regions, notes and boxes are events. Instants are events without length."""
    if "FRAME" in header[0]:
        raise EarmarkError(
            f"{into.source} is from Sonic Visualiser and counts audio frames, at a rate that it "
            "does not give. Export it with times in seconds."
        )
    length = named(header, "DURATION")
    layout: Layout = columns.with_others(
        header,
        {
            "onset": 0,
            "offset": named(header, "END", "TIME") if length is None else None,
            "length": length,
            "low_hz": named(header, "EXTENT START"),
            "high_hz": named(header, "EXTENT END"),
            "label": named(header, "LABEL"),
        },
    )
    records = to_records(without_furniture(rows, layout), layout, into)
    add_records(records, layout, rows.separator, into)


def read_svl(document: Element, into: Collector) -> None:
    """A layer that Sonic Visualiser saved in its own format."""
    into.cover("header", into.name)
    models = {model.get("dataset"): model for model in document.iter("model")}
    for dataset in document.iter("dataset"):
        model = models[dataset.attrib["id"]]
        rate = float(model.attrib["sampleRate"])
        for count, point in enumerate(dataset.iter("point"), 1):
            first = int(point.attrib["frame"])
            last = first + int(point.get("duration", 0))
            band = {}
            if "extent" in point.attrib:
                low = float(point.attrib["value"])
                band = {"low_hz": low, "high_hz": low + abs(float(point.attrib["extent"]))}
            label = point.get("label", "").strip() or UNNAMED
            into.add(f"point {count}", into.name, first / rate, last / rate, label, band)
