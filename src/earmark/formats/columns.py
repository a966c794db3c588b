"""Which column of a label table is which: by its header, or else by what it holds."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice, pairwise, takewhile
from typing import NamedTuple

from earmark.errors import EarmarkError, some
from earmark.formats.text import BLANKS, SAMPLE_ROWS, Collector, Row, Rows, cell_at, is_number
from earmark.names import folded, has_audio_suffix

# Names for each role, written without case, spaces or units. An earlier group wins over a later.
_NAMES = {
    "recording": [
        "filename",
        "file recording recordingname recordingid audio audiofile audiofilename soundfile "
        "soundfiles segmentid beginfile fname wav clip infile filenames",
        "path filepath audiopath beginpath",
    ],
    "onset": ["onset onsettime eventonset", "start starttime begin begintime from tmin timestart"],
    "offset": ["offset offsettime eventoffset", "end endtime stop stoptime to tmax timeend"],
    "length": ["duration length deltatime audioduration"],
    "label": [
        "eventlabel",
        "label",
        "class classname eventclass classlabel event eventname eventtype annotation species "
        "speciescode commonname category tag sound soundevent calltype",
        "name type text",
    ],
    "labels": ["eventlabels", "labels tags classes"],
    "confidence": ["confidence", "score probability prob conf"],
    "annotator": ["annotator annotatorid"],
    "low_hz": ["lowhz lowfreq lowfrequency minfreq freqlow fmin"],
    "high_hz": ["highhz highfreq highfrequency maxfreq freqhigh fmax"],
    "channel": ["channel"],
    "threshold": ["threshold"],
    "verdict": ["verdict"],
    "present": ["present"],
}
_ROLES = {
    name: (role, rank)
    for role, groups in _NAMES.items()
    for rank, group in enumerate(groups)
    for name in group.split()
}
UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds", "hz"], 1.0),
    **dict.fromkeys(["ms", "msec", "milliseconds"], 1e-3),
    **dict.fromkeys(["min", "mins", "minutes"], 60.0),
    "khz": 1e3,
}
_MEASUREMENT = re.compile(r".*[(\[.](s|ms|k?Hz(/ms)?|dB.*|U|bits|samples|frames|deg)[)\].]", re.I)
_ASK = "Add a header row, such as: filename, onset, offset, event_label."


@dataclass
class Layout:
    columns: dict[str, int]  # By role.
    others: dict[str, int] = field(default_factory=dict)  # By header. They are carried along.
    units: dict[str, float] = field(default_factory=dict)  # By role: seconds or hertz in one.
    header: list[str] | None = None
    blanks: frozenset[str] = BLANKS  # What stands for "none" in place of a weak label.


class Role(NamedTuple):
    name: str
    rank: int  # Of two columns with one role, that with the lower rank has it.
    unit: float


@lru_cache(maxsize=4096)
def _words(header: str) -> tuple[str, ...]:
    """The same for `Begin Time (s)`, R's `Begin.Time..s.` and `begin_time_s`."""
    return tuple(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", header[:80]).lower()))


@lru_cache(maxsize=4096)
def role_of(header: str) -> Role | None:
    words = _words(header)
    if "".join(words) in _ROLES:
        return Role(*_ROLES["".join(words)], 1.0)
    if words and words[-1] in UNITS:
        name = "".join(word for word in words[:-1] if word != "in")
        return Role(*_ROLES[name], UNITS[words[-1]]) if name in _ROLES else None
    return None


def has_role(header: str, *names: str) -> bool:
    role = role_of(header)
    return role is not None and role.name in names


def is_measurement(header: str) -> bool:
    return bool(_MEASUREMENT.fullmatch(unicodedata.normalize("NFKC", header[:80])))


def named(header: Sequence[str], *names: str) -> int | None:
    """The column with the first of these names that the header has, however it is punctuated."""
    keys = list(map(_words, header))
    return next((keys.index(_words(name)) for name in names if _words(name) in keys), None)


def with_others(header: list[str], columns: Mapping[str, int | None]) -> Layout:
    """A layout with the columns that were found, in which the rest are carried along."""
    found = {role: column for role, column in columns.items() if column is not None}
    others = {
        name: column
        for column, name in enumerate(header)
        if column not in found.values() and _is_carried(name)
    }
    units = {role: unit(header[column]) for role, column in found.items()}
    return Layout(found, others, units, header)


def _is_carried(header: str) -> bool:
    """A column without a name is an index that pandas or R added."""
    return bool(header) and not re.match(r"_|Unnamed: \d+$", header)


def first_event(rows: Sequence[Row]) -> int | None:
    """The first row with two numbers side by side. A header can only be above it."""
    for index, (_, cells) in enumerate(rows[:SAMPLE_ROWS]):
        times = _times_at(cells)
        # A score table's header may have numbers, as the names of classes.
        if times and not (times[0] >= 2 and names_both_times(cells[: times[0]][-2:])):
            return index
    return None


def names_both_times(pair: Sequence[str]) -> bool:
    return has_role(pair[0], "onset") and has_role(pair[1], "offset")


def header_row(rows: Sequence[Row]) -> int | None:
    """The row above the first event that names the most roles."""
    event = first_event(rows)
    most, found = 0, None
    for index, (_, cells) in enumerate(rows[: SAMPLE_ROWS if event is None else event]):
        if any(map(has_audio_suffix, cells)) and (found is not None or event is None):
            break  # A recording with a weak label or with none.
        roles = {role.name for role in map(role_of, cells[:500]) if role}
        if {"onset", "offset"} & roles:
            plausible = len(roles) > 1
        elif "recording" in roles and event is None:  # Files, weak labels or durations.
            plausible = len(roles) >= min(2, sum(map(bool, cells)))
        else:
            plausible = False
        if plausible and len(roles) > most:
            most, found = len(roles), index
    return found


def recording_column(header: Sequence[str]) -> int | None:
    roles = enumerate(map(role_of, header))
    found = [(role.rank, column) for column, role in roles if role and role.name == "recording"]
    return min(found)[1] if found else None


def describes_recordings(header: Sequence[str]) -> bool:
    """Whether it names recordings, and neither times nor labels, as a table of metadata does."""
    return recording_column(header) is not None and not any(
        has_role(name, "onset", "offset", "label", "labels") for name in header
    )


def unit(header: str) -> float:
    role = role_of(header)
    return role.unit if role else 1.0


def fit(rows: Sequence[Row]) -> tuple[int, ...]:
    """How well a separator splits a table: by its events, then its header, then its file names."""
    timed = [cells[: times[0]] for _, cells in rows if (times := _times_at(cells))]
    # Numbers within a label can pass for times. The real separator is then left in front of them.
    events = sum(not re.search(r"[\t,;|]", "".join(before)) for before in timed)
    roles = 0
    if (at := header_row(rows)) is not None:
        header, body = rows[at][1], [cells for _, cells in rows[at + 1 :]]
        roles = sum(role_of(name) is not None for name in header)
        onset = next((c for c, name in enumerate(header) if has_role(name, "onset")), None)
        events = max(events, sum(is_number(cell_at(cells, onset)) for cells in body))
    return events, roles, len(timed), sum(has_audio_suffix(cells[0]) for _, cells in rows)


def label_column(
    header: Sequence[str], candidates: Sequence[int], into: Collector, usual: int | None = None
) -> int | None:
    """The user's choice, the tool's `usual` one, or the candidate that is named like a label."""
    wanted = None if into.label_column is None else folded(into.label_column)
    asked = next((column for column, name in enumerate(header) if folded(name) == wanted), None)
    offered = [*candidates] if asked is None else [asked]
    if into.choose(header[column] for column in offered) is not None:
        return asked
    if usual is not None:
        return usual
    roles = {column: role_of(header[column]) for column in candidates}
    ranks = {column: role.rank for column, role in roles.items() if role and role.name == "label"}
    best = [column for column, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) > 1:
        raise which_labels([header[column] for column in best], into)
    return best[0] if best else None


def which_labels(names: Iterable[str], into: Collector) -> EarmarkError:
    return EarmarkError(
        f"{into.source}: which of {some(names, 20)} holds the labels? Choose with --label-column."
    )


def from_header(header: list[str], into: Collector, usual_label: int | None = None) -> Layout:
    candidates = [
        column
        for column, name in enumerate(header)
        if has_role(name, "label")
        or (_is_carried(name) and role_of(name) is None and not is_measurement(name))
    ]
    label = label_column(header, candidates, into, usual_label)
    rivals = defaultdict(list)
    for column, role in enumerate(map(role_of, header)):
        if role and role.name != "label" and column != label:
            rivals[role.name].append((role.rank, column))
    if "offset" in rivals:
        rivals.pop("length", None)
    if label is not None:
        rivals.pop("labels", None)
    if "confidence" not in rivals:
        rivals.pop("threshold", None)
    columns: dict[str, int | None] = {"label": label}
    for name, ranked in rivals.items():
        best, columns[name] = min(ranked)
        if len(tied := [header[column] for rank, column in ranked if rank == best]) > 1:
            raise EarmarkError(
                f"{into.source}: each of the columns {some(tied)} could be the {name}. "
                "Rename all but one."
            )
    if ("onset" in columns) != ("offset" in columns or {"onset", "length"} <= set(columns)):
        raise EarmarkError(
            f"{into.source}: the columns {some(header, 20)} lack an onset or an offset."
        )
    if "onset" in columns and label is None and "labels" not in columns and candidates:
        raise which_labels([header[column] for column in candidates], into)
    return with_others(header, columns)


def _times_at(cells: Sequence[str]) -> list[int]:
    """The first run of two or more numbers."""
    numeric = [is_number(cell) for cell in cells[:12]]
    for first, pair in enumerate(pairwise(numeric)):
        if all(pair):
            return list(range(first, [*numeric, False].index(False, first)))
    return []


def from_content(rows: Rows) -> tuple[Layout, Iterable[Row]]:
    """The layout of a table without a header, and its rows without any title."""
    timed = list(islice((row for row in rows if row[1][0] != "\\" and _times_at(row[1])), 1000))
    if not timed:
        return _without_times(list(rows))
    sample = [cells for _, cells in timed]
    run = min(Counter(tuple(_times_at(cells)) for cells in sample), key=len)
    first, width = run[0], max(max(i for i, c in enumerate(cells) if c) for cells in sample) + 1

    def every(column: int, test: Callable[[str], bool]) -> bool:
        return all(test(cell_at(cells, column)) for cells in sample)

    if len(run) > 2 and not (run[-1] == width - 1 and every(first + 2, str.isdigit)):
        raise EarmarkError(f"line {timed[0][0]} has {len(run)} numbers in a row. {_ASK}")
    if len(run) > 3 and every(first, str.isdigit) and not first:
        raise EarmarkError(f"line {timed[0][0]} holds only numbers. {_ASK}")
    columns = {"onset": first, "offset": first + 1}
    files = [column for column in range(width) if every(column, has_audio_suffix)]
    if first and width == first + 2:  # Nothing follows the times.
        columns |= {} if first - 1 in files else {"label": first - 1}
        columns |= {"recording": (files or [0])[0]} if files or first > 1 else {}
    elif first > 1 and not files:  # ELAN's tier and participant look like a name and a scene.
        raise EarmarkError(
            f"line {timed[0][0]} has no audio file: {sample[0][0]!r:.40} could be the recording "
            f"or ELAN's tier. {_ASK} From ELAN, export the durations too, or give the .eaf file."
        )
    elif first and files == [first + 2]:
        columns |= {"label": 0, "recording": first + 2}
    else:
        columns |= {"label": first + 2} | ({"recording": (files or [0])[0]} if first else {})
        if every(first + 3, is_number):
            columns["confidence"] = first + 3
        elif every(first + 3, lambda cell: cell.startswith(("/m/", "/t/", "/g/"))):
            columns["labels"] = columns.pop("label")  # An AudioSet segment list.

    before = list(takewhile(lambda row: row != timed[0], rows))
    for line, cells in before:
        if sum(map(bool, cells)) >= max(3, width):
            raise EarmarkError(f"line {line} is neither a known header nor an event. {_ASK}")
    # Above the first event, a row with neither an audio file's name nor a time is a title.
    recording = columns.get("recording")
    above = [
        (line, cells)
        for line, cells in before
        if has_audio_suffix(cell_at(cells, recording))
        or is_number(cell_at(cells, first) or cell_at(cells, first + 1))
    ]
    return Layout(columns), chain(above, rows.after(len(before)))


def _without_times(rows: list[Row]) -> tuple[Layout, list[Row]]:
    """A list of audio files: alone, or with their durations or their weak labels."""
    listed = [row for row in rows if has_audio_suffix(row[1][0])]
    if rows and not listed:
        if all(is_number(cell_at(cells, 1)) and not is_number(cells[0]) for _, cells in rows):
            return Layout({"recording": 0, "length": 1}), rows
        raise EarmarkError(f"line {rows[0][0]} ({rows[0][1][0]!r:.60}) is not a label row. {_ASK}")
    rows = rows[rows.index(listed[0]) :] if listed else []
    seconds = [(cells[0], cells[1]) for _, cells in rows if cell_at(cells, 1)]
    if all(f"/{second}/" in f"/{name}" for name, second in seconds):  # DCASE 2017's scene column.
        return Layout({"recording": 0} if rows else {}), rows
    role = "length" if all(is_number(second) for _, second in seconds) else "labels"
    for line, cells in rows:
        if any(cells[2:]):
            raise EarmarkError(f"line {line} has no onset and offset that can be read. {_ASK}")
    return Layout({"recording": 0, role: 1}), rows
