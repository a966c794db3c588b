"""Reading labels: from one file in any format, to a folder of them paired with its recordings."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import numpy as np

from earmark.errors import EarmarkError, some
from earmark.events import Events, microseconds
from earmark.files import Journals, Kind, PathLike
from earmark.formats import columns, field_tools, label_studio, research_tools, tables
from earmark.formats.score_files import BINARY_SUFFIX, SCORE_SUFFIXES, is_score_file
from earmark.formats.text import (
    SAMPLE_ROWS,
    Collector,
    Row,
    Rows,
    cell_at,
    read_text,
    split_rows,
    unprotected,
)
from earmark.names import (
    AUDIO_SUFFIXES,
    files_under,
    find_recordings,
    folded,
    match_recordings,
    name_files,
    recording_beside,
    told_apart,
    twin_spellings,
    without_audio_suffix,
)

_NOT_READ = {
    r"WEBVTT|\d+\s+[\d:,]+ --> ": "subtitles",
    r"Date;Time;Sci_Name;": "BirdNET-Pi's log, which gives clock times and no recordings",
    r"(?i)<!doctype html|<html": "a web page",
    r"\{\\rtf": "rich text",
}
LABEL_SUFFIXES = tuple(
    ".tsv .csv .txt .json .jsonl .textgrid .jams .ann .lab .eaf .rttm .svl".split()
)
_ABOUT = re.compile(r"readme|licen[cs]e|credits", re.IGNORECASE)
_TOOL_SUFFIX = re.compile(
    r"((\.Table\.\d+)?\.selections|\.BirdNET\.[\w.]+|\.audacity|\.label-studio|[._]labels)?"
    r"\.[^./]*$",
    re.IGNORECASE,
)
log = logging.getLogger("earmark")


# Reading one label file. A tool's format is known by its own marks, and the rest are tables.


type Reader = Callable[[list[str], Rows, Collector], None]

# Tools whose tables have a header: how to know the header, and how to read the rows under it.
_TABLES: list[tuple[Callable[[list[str]], bool], Reader]] = [
    (field_tools.is_raven, field_tools.read_raven),
    (field_tools.is_kaleidoscope, field_tools.read_kaleidoscope),
    (field_tools.is_birdnet, field_tools.read_birdnet),
    (label_studio.is_header, label_studio.read_table),
    (research_tools.is_elan_header, research_tools.read_elan_columns),
    (research_tools.is_sonic_header, research_tools.read_sonic),
]


def read_file(path: Path, into: Collector) -> None:
    text = read_text(path)
    try:
        _read(text, path, into)
        return
    except EarmarkError:
        raise
    # Some formats are nested, and a damaged file can lack any part or hold any type.
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    except ElementTree.ParseError as error:
        cause = str(error)
    except StopIteration, RuntimeError:
        cause = "it ends too soon, or is nested too deeply"
    raise EarmarkError(f"{path} is not a whole label file: {cause}. Export it again.")


def _read(text: str, path: Path, into: Collector) -> None:
    head = text[:1000].lstrip()
    for mark, name in _NOT_READ.items():
        if re.match(mark, head):
            raise EarmarkError(f"{path} holds {name}. Earmark does not read that format.")
    if re.match(r'(File type = )?"ooTextFile', head):
        research_tools.read_textgrid(text, into)
    elif re.match(r"<\?xml|<!DOCTYPE|<ANNOTATION_DOCUMENT|<sv>", head):
        _read_xml(ElementTree.fromstring(text.lstrip()), into)
    elif tables.is_listened(head):
        tables.read_listened(text, into)
    elif re.match(r'\{\s*["}]|\[\s*[{\]]', head) or path.suffix.lower() in (".json", ".jams"):
        _read_any_json(json.loads(text), into)
    elif field_tools.is_audacity(text):
        field_tools.read_audacity(text, into)
    elif research_tools.is_rttm(text):
        research_tools.read_rttm(text, into)
    else:
        _read_table(split_rows(text, columns.fit), into)
    if field_tools.has_birdnet_name(path):
        into.mark_thresholded()


def _read_xml(document: ElementTree.Element, into: Collector) -> None:
    if document.tag == "ANNOTATION_DOCUMENT":
        research_tools.read_eaf(document, into)
    elif document.tag == "sv":
        research_tools.read_svl(document, into)
    else:
        raise EarmarkError(
            f"{into.source} is XML of the kind {document.tag!r:.60}. "
            "Earmark reads only ELAN's and Sonic Visualiser's."
        )


def _read_any_json(data: object, into: Collector) -> None:
    if isinstance(data, dict) and "file_metadata" in data:
        research_tools.read_jams(data, into)
    elif label_studio.recognises(data):
        label_studio.read(data, into)
    else:
        tables.read_json(data if isinstance(data, dict) else {"events": data}, into)


def _read_table(rows: Rows, into: Collector) -> None:
    first = rows.first(100)
    event = columns.first_event(first)
    # The first row is looked at in any case, because a tool may name a column with a number.
    for at, (_, header) in enumerate(first[: SAMPLE_ROWS if event is None else max(1, event)]):
        for recognises, read in _TABLES:
            if recognises(header):
                read(header, rows.after(at + 1), into)
                return
    if implied := research_tools.sonic_header_of(first):
        research_tools.read_sonic(implied, rows, into)
    elif research_tools.is_elan_export(first):
        research_tools.read_elan_export(rows, into)
    else:
        tables.read(rows, into)


# Labels in a folder: which files are labels, one table from them, and their recordings.


# What a file is: labels, frame scores, Earmark's own unedited detections, or something else.
#
# Every command that looks into a folder asks here.


def kinds_under(folder: Path) -> Iterator[tuple[str, Path, Kind]]:
    """Each file that could hold labels or scores, with its name within `folder`."""
    found = dict(files_under(folder, (*LABEL_SUFFIXES, BINARY_SUFFIX)))
    models = tuple(prefix for name in found if (prefix := _model_folder(folder, name)) is not None)
    journals = Journals()
    for name, path in found.items():
        yield name, path, "other" if name.startswith(models) else kind_of(path, journals)


def _model_folder(folder: Path, name: str) -> str | None:
    """The start of the name, if this file marks a finished model or one in training."""
    if f"/{name}".endswith("/training/run.json"):
        return name.removesuffix("training/run.json")
    is_manifest = name.rpartition("/")[2] == "model.json"
    if is_manifest and (folder / name).with_name("weights.safetensors").exists():
        return name.removesuffix("model.json")
    return None


def holds_scores(path: Path) -> bool:
    """Whether a file is frame scores, or a folder has any. A few of its files are looked at."""
    if not path.is_dir():
        return is_score_file(path)
    files = [file for _, file in files_under(path, SCORE_SUFFIXES)]
    return any(map(is_score_file, files[:: 1 + len(files) // 7]))


def kind_of(path: Path, journals: Journals) -> Kind:
    """Labels are whatever is nothing else. Reading them shows whether they can be understood."""
    if written := journals.kind(path):
        return written
    if is_score_file(path):
        return "scores"
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        with path.open(errors="replace") as file:
            return "labels" if tables.is_listened(file.read(1000)) else "other"
    is_about = _ABOUT.fullmatch(path.stem) and not recording_beside(path)
    if is_about or suffix == BINARY_SUFFIX or field_tools.is_side_file(path):
        return "other"
    return "labels"


# Labels from several files as one table, and paired with the recordings that they are about.


type Purpose = Literal["labels", "detections", "either"]


@dataclass(frozen=True)
class LabelFile:
    path: Path
    name: str  # The recording that the file's own name implies.
    events: Events
    audio_paths: Mapping[str, str]  # By recording, where the tool that made the file had it.


def read_events(
    path: PathLike | Sequence[PathLike],
    *,
    label_column: str | None = None,
    label_names: PathLike | Mapping[str, str] | None = None,
    problems: list[str] | None = None,
    purpose: Purpose = "either",
) -> Events:
    """Read the events in a label file, in all those under a folder, or in a list of either.

    `label_column` names the column, tier, Label Studio control or JAMS namespace that holds the
    labels. `label_names` renames them: a mapping, or a file with an id and a name on each line.
    Bad rows raise an error, unless `problems` is a list to put them in.

    A folder can hold both people's labels and Earmark's own unedited detections. The `purpose`
    "labels" leaves the detections out, and "detections" prefers them to other files about the same
    recordings.
    """
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else list(map(Path, path))
    files = read_label_files(paths, purpose, label_column, problems)
    is_one_file = [file.path for file in files] == paths and len(paths) == 1
    events = files[0].events if is_one_file else combine(files, problems)
    return events if label_names is None else renamed(events, label_names)


def read_label_files(
    paths: Sequence[Path],
    purpose: Purpose,
    label_column: str | None = None,
    problems: list[str] | None = None,
) -> list[LabelFile]:
    """A file that is given by name is read whatever it is."""
    detections: set[Path] = set()

    def search(folder: Path) -> list[tuple[str, Path]]:
        found = [entry for entry in kinds_under(folder) if entry[2] in ("labels", "detections")]
        detections.update(path for _, path, kind in found if kind == "detections")
        kept = [(n, path) for n, path, _ in found if purpose != "labels" or path not in detections]
        if found and not kept:
            raise EarmarkError(
                f"{folder} holds only detections that nobody has edited, and those are not labels. "
                "To use them as such, copy them with `earmark labels convert`."
            )
        return kept

    files = read_named(name_files(paths, search, "label files"), label_column, problems)
    if purpose != "detections" or not detections:
        return files
    detected = {name for file in files if file.path in detections for name in _covered(file)}
    others = {name for file in files if file.path not in detections for name in _covered(file)}
    doubled = match_recordings(others, detected)
    return [f for f in files if f.path in detections or doubled.keys().isdisjoint(_covered(f))]


def read_named(
    paths: Mapping[str, Path],
    label_column: str | None = None,
    problems: list[str] | None = None,
    failures: dict[Path, EarmarkError] | None = None,
) -> list[LabelFile]:
    """A file that cannot be read is an error, unless there are `failures` or `problems` for it."""
    read: dict[Path, Collector] = {}
    for name, path in paths.items():
        into = Collector(str(path), implied_name(name), label_column, problems)
        try:
            read_file(path, into)
            read[path] = into
        except EarmarkError as error:
            if failures is not None:
                failures[path] = error
            elif problems is not None:
                problems.append(str(error))
            else:
                raise
    offering = [into for into in read.values() if into.choices]
    offered = {folded(choice) for into in offering for choice in into.choices}
    if label_column is not None and offering and folded(label_column) not in offered:
        raise offering[0].no_such_choice()
    short = told_apart(
        {full: least for into in read.values() for full, least in into.paths.items()}
    )
    return [
        LabelFile(
            path,
            into.name,
            into.events().renamed(short, {}) if into.paths else into.events(),
            {short[full]: full for full in into.paths},
        )
        for path, into in read.items()
    ]


def implied_name(name: str) -> str:
    """The recording that a label file of this name is about."""
    return _TOOL_SUFFIX.sub("", name) or name


def _covered(file: LabelFile) -> Mapping[str, float | None]:
    """Among other files, one with a header and no rows is about the recording of its own name."""
    if file.events.verdict is not None:  # No verdicts yet say nothing about any recording.
        return file.events.durations
    return file.events.durations or {file.name: None}


def combine(files: Sequence[LabelFile], problems: list[str] | None = None) -> Events:
    """One table from several. A recording's events must not come twice.

    Copies in two formats, such as Scaper writes, count once. Files that name different
    annotators are different opinions, and all count. Tables of verdicts add to the others.
    """
    if len(files) == 1:
        return replace(files[0].events, durations=_covered(files[0]))
    seen: dict[tuple[str, frozenset[str]], tuple[Path, list[tuple]]] = {}
    parts, judged = [], []
    tables = _spelt_alike([replace(file.events, durations=_covered(file)) for file in files])
    for file, events in zip(files, tables, strict=True):
        if events.verdict is not None:
            judged.append(events)
            continue
        keep = np.ones(len(events), bool)
        # Some formats keep times to the millisecond only. Weak labels have none.
        times = np.nan_to_num(np.stack([events.onset, events.offset], axis=1), nan=-1)
        times = (microseconds(times) + 500) // 1000
        for recording, rows in events.rows_by_recording().items():
            if not rows:
                continue
            annotators = frozenset(
                events.extra["annotator"][rows] if "annotator" in events.extra else ()
            )
            content = sorted(zip(events.label[rows], times[rows].tolist(), strict=True))
            first, known = seen.setdefault((recording, annotators), (file.path, content))
            if known != content:
                Collector(str(file.path), recording, problems=problems).complain(
                    repr(recording),
                    f"{first} gives other events. Pass one file, or add annotator columns.",
                )
            keep[rows] = first == file.path
        parts.append(events.select(keep))
    if judged:
        return _with_verdicts(parts, judged, problems)
    return Events.concatenate(parts)


def _with_verdicts(marks: list[Events], judged: list[Events], problems: list[str] | None) -> Events:
    """Each person's word on an event counts once, however many tables have the event.

    A yes or a no goes before a plain label, and that goes before an "unsure".
    """
    parts = [*judged, *(table.counted() for table in marks)]
    table = Events.concatenate(parts)
    source = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    verdict = table.extra["verdict"]
    rank = np.where(source >= len(judged), 1, np.where(verdict == "unsure", 2, 0))
    who = table.extra.get("annotator", np.full(len(table), ""))
    keep = np.ones(len(table), bool)
    for one, other in _same_events(table):
        first, second = sorted((one, other), key=lambda row: (rank[row], row))
        are_two_people = who[one] and who[other] and who[one] != who[other]
        if source[one] == source[other] or are_two_people:
            continue
        if rank[second] == 0 and verdict[first] != verdict[second]:
            # Edges that were moved can leave a no beside a yes. Only the same span is a conflict.
            if np.ptp(table.select([one, other], {}).spans(), axis=0).max() <= 1000:
                Collector(table.where(second), "", problems=problems).complain(
                    f"verdict {verdict[second]}",
                    f"{table.where(first)} says {verdict[first]}. Delete one of the rows.",
                )
        elif not rank[first] == rank[second] == 1:
            keep[second] = False
    return table.select(keep)


def _same_events(table: Events) -> Iterator[tuple[int, int]]:
    """Pairs of rows with one recording and label, which share over half of the time they cover."""
    groups: dict[tuple[str, str], list[tuple[int, int, int]]] = {}
    for row, (onset, offset) in enumerate(table.spans().tolist()):
        groups.setdefault((table.recording[row], table.label[row]), []).append((onset, offset, row))
    for spans in map(sorted, groups.values()):
        for index, (onset, offset, row) in enumerate(spans):
            for later in range(index + 1, len(spans)):
                start, end, other = spans[later]
                if 2 * start > onset + offset:
                    break
                shared, covered = min(offset, end) - start, max(offset, end) - onset
                if 2 * shared > covered or not covered:
                    yield row, other


def _spelt_alike(tables: list[Events]) -> list[Events]:
    """Dog in one file and dog in another are spelt as most often, unless a file has both."""
    if not twin_spellings(label for table in tables for label in table.labels):
        return tables
    apart = {folded(label) for table in tables for label in twin_spellings(table.labels)}
    uses = Counter(label for table in tables for label in table.label)
    usual = {folded(label): label for label in sorted(uses, key=lambda k: (uses[k], k))}
    spelling = {label: usual[folded(label)] for label in uses if folded(label) not in apart}
    return [table.renamed({}, spelling) for table in tables]


def counted(events: Events, threshold: float | None) -> Events:
    """The events that count, with a note if the usual threshold left some out."""
    kept = events.counted(threshold)
    if events.verdict is not None:
        log.info("Of %d verdicts, %d are yes and count as events.", len(events), len(kept))
    elif threshold is None and len(kept) < len(events):
        log.info(
            "The table was not thresholded, so the %d of %d events with a confidence over %g "
            "count. Set another with --threshold.",
            len(kept),
            len(events),
            events.default_threshold,
        )
    return kept


def by_audio_names(events: Events, audio: Collection[str], what: str) -> Events:
    """Only the recordings that have audio, named as `audio` names them."""
    pairs = match_recordings(events.durations, audio, given_together=True)
    if not pairs and events.durations:
        raise EarmarkError(
            f"The {what} name {some(events.durations)}, but the audio is {some(audio)}."
        )
    if lost := [name for name in events.durations if name not in pairs]:
        log.warning("The %s of %s have no audio.", what, some(lost))
    return events.within(pairs).renamed(pairs, {})


def with_audio(files: Sequence[LabelFile], audio: Collection[str]) -> tuple[Events, list[str]]:
    """The events by the names of `audio`, and the labelled recordings that have no audio.

    A table's `a.wav` is first looked for where its tool had it, and then beside the table.
    """
    places = [{name: _places(file, name) for name in _covered(file)} for file in files]
    found: dict[str, str] = {}
    for rank in range(3):  # Each of the `_places` in turn, for the recordings not yet found.
        left = [
            {options[rank] for options in named.values() if found.keys().isdisjoint(options)}
            for named in places
        ]
        # Two tables may name one recording differently, so each table of several pairs by itself.
        for names in left:
            if len(names) > 1:
                found |= match_recordings(names, audio)
        single = {name for names in left if len(names) == 1 for name in names}
        found |= match_recordings(single, audio)
    paired = []
    lost: dict[str, None] = {}
    for file, named in zip(files, places, strict=True):
        pairs = {
            name: found[place]
            for name, options in named.items()
            for place in reversed(options)
            if place in found
        }
        lost |= dict.fromkeys(name for name in named if name not in pairs)
        events = replace(file.events, durations=_covered(file)).within(pairs).renamed(pairs, {})
        if pairs:
            paired.append(replace(file, events=events))
    return combine(paired), list(lost)


def _places(file: LabelFile, name: str) -> tuple[str, str, str]:
    """Where a recording may be, from the surest place to the least sure."""
    folder, _, stem = file.name.rpartition("/")
    beside = f"{folder}/{name}" if folder and name != file.name else name
    # `site1/a.txt` that names `a.wav` is about no other site's `a.wav`.
    anywhere = beside if without_audio_suffix(name) == stem else name
    return file.audio_paths.get(name, beside), beside, anywhere


def renamed(events: Events, names: PathLike | Mapping[str, str]) -> Events:
    return events.renamed(
        {}, names if isinstance(names, Mapping) else _read_label_names(Path(names))
    )


def _read_label_names(path: Path) -> dict[str, str]:
    """Ids and their names, as in AudioSet's `mid_to_display_name.tsv`: the last column names."""
    rows = split_rows(read_text(path), lambda rows: (any(len(c) > 1 for _, c in rows),))
    names = {key: cells[-1] for _, cells in rows if cells[-1] for key in cells[:-1]}
    if not names:
        raise EarmarkError(f"{path} needs a label's id and its name on each line.")
    return names


# Tables that go with labels: durations and metadata.


def read_durations(path: Path) -> dict[str, float]:
    """Seconds by recording, from a table or from the audio files under a folder."""
    if path.is_dir():
        from earmark.audio import read_duration

        return {name: read_duration(file) for name, file in find_recordings([path]).items()}
    durations = read_events(path).durations
    if unknown := [name for name, seconds in durations.items() if seconds is None]:
        raise EarmarkError(
            f"{path} gives no duration for {some(unknown)}. "
            "It needs the columns filename and duration, in seconds."
        )
    return {name: seconds for name, seconds in durations.items() if seconds is not None}


def locate_audio(
    events: Events, folder: Path | None, label_paths: Iterable[Path]
) -> tuple[Events, dict[str, Path]]:
    """Each recording's file: under `folder`, which then gives lengths too, or beside its labels."""
    if folder is None:
        beside: dict[str, Path] = {}
        for path in label_paths:
            if path.is_dir():
                beside |= dict(files_under(path, AUDIO_SUFFIXES))
            elif sound := recording_beside(path.with_name(f"{implied_name(path.name)}.txt")):
                beside[sound.name] = sound
        pairs = match_recordings(events.durations, beside)
        return events, {name: beside[other] for name, other in pairs.items()}
    from earmark.audio import read_duration

    files = find_recordings([folder])
    pairs = match_recordings(events.durations, files, given_together=True)
    if lost := [name for name in events.durations if name not in pairs]:
        raise EarmarkError(f"{folder} has no audio for {some(lost)}.")
    sounds = {name: files[other] for name, other in pairs.items()}
    lengths = {
        name: known or read_duration(sounds[name]) for name, known in events.durations.items()
    }
    return replace(events, durations=lengths), sounds


def read_metadata(path: Path, column: str, required: bool = True) -> dict[str, list[str]]:
    """One column's values by recording. A cell may list several, with semicolons between."""
    rows, at = _with_header(path)
    named = None if at is None else columns.recording_column(rows[at][1])
    if at is None or named is None:
        raise EarmarkError(f"{path} needs a header row with a filename column.")
    header = rows[at][1]
    if folded(column) not in (keys := list(map(folded, header))):
        if not required:
            return {}
        raise EarmarkError(f"{path} has no column {column!r}, only {some(header, 20)}.")
    spelt: dict[str, str] = {}  # Kitchen and kitchen are one group.
    values: dict[str, dict[str, None]] = {}
    for _, cells in rows[at + 1 :]:
        listed = values.setdefault(unprotected(cell_at(cells, named)), {})
        for value in cell_at(cells, keys.index(folded(column))).split(";"):
            if value.strip():
                listed[spelt.setdefault(folded(value), value.strip())] = None
    return {name: list(listed) for name, listed in values.items()}


def is_metadata(path: Path) -> bool:
    rows, at = _with_header(path)
    return at is not None and columns.describes_recordings(rows[at][1])


def _with_header(path: Path) -> tuple[list[Row], int | None]:
    """The rows, and the widest of the first ones that has a filename column."""

    def width(row: Row) -> int:
        _, cells = row
        return 0 if columns.recording_column(cells) is None else sum(map(bool, cells))

    rows = list(split_rows(read_text(path), lambda rows: (max(map(width, rows), default=0),)))
    at = max(range(len(rows[:SAMPLE_ROWS])), key=lambda i: width(rows[i]), default=None)
    return rows, at
