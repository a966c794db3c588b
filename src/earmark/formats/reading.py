"""Reading labels from a file in any format, or from a folder of such files."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from earmark.errors import EarmarkError
from earmark.events import Events
from earmark.formats import event_table, jams, json_table, label_studio, textgrid
from earmark.formats.collector import Collector
from earmark.formats.text import read_text, split_rows
from earmark.names import find_files, folded, twin_spellings
from earmark.times import microseconds

LABEL_SUFFIXES = (".tsv", ".csv", ".txt", ".json", ".textgrid", ".jams", ".ann", ".lab")
_TOOL_SUFFIX = re.compile(
    r"((\.Table\.\d+)?\.selections|\.BirdNET\.[\w.]+|\.audacity|[._]labels)?\.[^./]*$",
    re.IGNORECASE,
)
_NOT_LABELS = re.compile(r"readme|licen[cs]e|credits", re.IGNORECASE)


def read_events(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    label_column: str | None = None,
    label_names: str | os.PathLike[str] | Mapping[str, str] | None = None,
    problems: list[str] | None = None,
) -> Events:
    """The events in a label file, in all those under a folder, or in a list of either.

    `label_column` names the column, TextGrid tier, Label Studio control or JAMS namespace that
    holds the labels. `label_names` renames them: a mapping, or a file with an id and a name on
    each line. Bad rows raise an error, unless `problems` is a list to put them in.
    """
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else list(map(Path, path))
    tables = read_tables(paths, label_column, problems)
    for file, (name, table) in tables.items():
        if len(tables) > 1 and not table.durations:  # A header and no rows: a recording of its own.
            tables[file] = name, replace(table, durations={name: None})
    events = combine({file: table for file, (_, table) in tables.items()}, problems)
    return events if label_names is None else renamed(events, label_names)


def read_tables(
    paths: Sequence[Path], label_column: str | None = None, problems: list[str] | None = None
) -> dict[Path, tuple[str, Events]]:
    """For each file, the recording that its name implies, and its events."""
    tables = {}
    for name, file in find_files(paths, LABEL_SUFFIXES, "label files").items():
        if is_not_labels(file) and file not in paths:
            continue
        try:
            tables[file] = read_table(name, file, label_column, problems)
        except EarmarkError as error:
            if problems is None:
                raise
            problems.append(str(error))
    return tables


def is_not_labels(path: Path) -> bool:
    return bool(_NOT_LABELS.fullmatch(path.stem))


def implied_name(name: str) -> str:
    """The recording that a label file of this name is about."""
    return _TOOL_SUFFIX.sub("", name) or name


def read_table(
    name: str, path: Path, label_column: str | None, problems: list[str] | None = None
) -> tuple[str, Events]:
    into = Collector(str(path), implied_name(name), label_column, problems)
    return into.name, _read_file(path, into)


def _read_file(path: Path, into: Collector) -> Events:
    text = read_text(path)
    head = text[:200].lstrip()
    if "ooTextFile" in head:
        kind = "TextGrid"
    elif re.match(r'\{\s*["}]|\[\s*[{\]]', head) or path.suffix.lower() in (".json", ".jams"):
        kind = "Earmark, Label Studio or JAMS"
    else:
        event_table.read(text, into)
        return into.events()
    try:
        if kind == "TextGrid":
            textgrid.read(text, into)
        else:
            _read_json(json.loads(text), into)
        return into.events()
    except EarmarkError:
        raise
    # These formats are nested, and a damaged file can lack any part or hold any type.
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
    except StopIteration, RuntimeError:
        cause = "it ends too soon, or is nested too deeply"
    raise EarmarkError(f"{path} is not a whole {kind} file: {cause}. Export it again.")


def _read_json(data: object, into: Collector) -> None:
    if isinstance(data, dict) and "file_metadata" in data:
        jams.read(data, into)
    elif label_studio.recognises(data):
        label_studio.read(data, into)
    else:
        json_table.read(data if isinstance(data, dict) else {"events": data}, into)


def _spelt_alike(tables: Mapping[Path, Events]) -> Mapping[Path, Events]:
    """Dog in one file and dog in another are spelt as most often, unless a file has both."""
    if not twin_spellings(label for table in tables.values() for label in table.labels):
        return tables
    apart = {folded(label) for table in tables.values() for label in twin_spellings(table.labels)}
    uses = Counter(label for table in tables.values() for label in table.label)
    usual = {folded(label): label for label in sorted(uses, key=lambda k: (uses[k], k))}
    spelling = {label: usual[folded(label)] for label in uses if folded(label) not in apart}
    return {path: table.renamed({}, spelling) for path, table in tables.items()}


def combine(tables: Mapping[Path, Events], problems: list[str] | None = None) -> Events:
    """One table from several. A recording's events must not come twice.

    Copies in two formats, such as Scaper writes, count once. Files that name different
    annotators are different opinions, and all count.
    """
    if len(tables) == 1:
        return next(iter(tables.values()))
    seen: dict[tuple[str, frozenset[str]], tuple[Path, list[tuple]]] = {}
    parts = []
    for path, events in _spelt_alike(tables).items():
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
            first, known = seen.setdefault((recording, annotators), (path, content))
            if known != content:
                Collector(str(path), recording, problems=problems).complain(
                    repr(recording),
                    f"{first} gives other events. Pass one file, or add annotator columns.",
                )
            keep[rows] = first == path
        parts.append(events.select(keep))
    return Events.concatenate(parts)


def renamed(events: Events, names: str | os.PathLike[str] | Mapping[str, str]) -> Events:
    return events.renamed(
        {}, names if isinstance(names, Mapping) else _read_label_names(Path(names))
    )


def _read_label_names(path: Path) -> dict[str, str]:
    """Ids and their names, as in AudioSet's `mid_to_display_name.tsv`: the last column names."""
    rows, _ = split_rows(read_text(path), lambda rows: any(len(cells) > 1 for _, cells in rows))
    names = {key: cells[-1] for _, cells in rows if cells[-1] for key in cells[:-1]}
    if not names:
        raise EarmarkError(f"{path} needs a label's id and its name on each line.")
    return names
