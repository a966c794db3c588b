"""Which column of a label table is which: by its header, or else by what it holds."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from earmark.errors import EarmarkError, some
from earmark.formats.text import SAMPLE_ROWS, Row, cell_at, is_number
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
    "selection": ["selection"],
    "view": ["view"],
    "file_offset": ["fileoffset"],
}
_ROLES = {
    name: (role, rank)
    for role, groups in _NAMES.items()
    for rank, group in enumerate(groups)
    for name in group.split()
}
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds", "hz"], 1.0),
    **dict.fromkeys(["ms", "msec", "milliseconds"], 1e-3),
    **dict.fromkeys(["min", "mins", "minutes"], 60.0),
    "khz": 1e3,
}
_UNSPLIT = re.compile(r"[\t,;] ?\d[\d.:]*+[\t,;] ?\d")  # Times that another separator would split.
_ASK = "Add a header row, such as: filename, onset, offset, event_label."


@dataclass
class Layout:
    columns: dict[str, int]  # By role.
    others: dict[str, int] = field(default_factory=dict)  # By header. They are carried along.
    units: dict[str, float] = field(default_factory=dict)  # By role: seconds or hertz in one.
    header: list[str] | None = None


def _role(header: str) -> tuple[str, int, float] | None:
    words = re.findall(r"[a-z0-9]+", header[:80].lower())
    if "".join(words) in _ROLES:
        return *_ROLES["".join(words)], 1.0
    if words and words[-1] in _UNITS:
        name = "".join(word for word in words[:-1] if word != "in")
        return (*_ROLES[name], _UNITS[words[-1]]) if name in _ROLES else None
    return None


def _header(rows: Sequence[Row]) -> tuple[int, int | None]:
    """How many roles the likeliest header names, and which row it is."""
    rows = rows[:SAMPLE_ROWS]
    timed = [bool(_times_at(cells)) for _, cells in rows]
    has_events = any(timed) or any(_UNSPLIT.search(cell) for _, cells in rows for cell in cells)
    size, at = 0, None
    for index, (_, cells) in enumerate(rows):
        roles = {role[0] for role in map(_role, cells[:500]) if role}
        if {"onset", "offset"} & roles:
            plausible = len(roles) > 1
        else:  # A list of files, weak labels or durations, unless it is a title over events.
            plausible = "recording" in roles and len(roles) >= min(2, sum(map(bool, cells)))
            plausible = plausible and not has_events
        if plausible and len(roles) > size and not (timed[index] and "onset" not in roles):
            size, at = len(roles), index
    return size, at


def header_row(rows: Sequence[Row]) -> int | None:
    return _header(rows)[1]


def recording_column(header: Sequence[str]) -> int | None:
    roles = [
        (role[1], i) for i, role in enumerate(map(_role, header)) if role and role[0] == "recording"
    ]
    return min(roles)[1] if roles else None


def describes_recordings(header: Sequence[str]) -> bool:
    """Whether it names recordings, and neither times nor labels, as a table of metadata does."""
    roles = {role[0] for role in map(_role, header) if role}
    return "recording" in roles and not roles & {"onset", "offset", "label", "labels"}


def first_score_column(header: Sequence[str]) -> int | None:
    """Where the labels begin, if this is the header of a score table."""
    first = 3 if re.fullmatch(r"|index|unnamed: 0", folded(header[0])) else 2
    roles = [role[0] if role else None for role in map(_role, header[first - 2 :])]
    # A class may be called "sound" or "tag". It is not called "label" or "filename".
    describes = {"eventlabel", "label", "class", "filename", "annotation", "confidence"}
    named = {re.sub(r"[^a-z0-9]", "", name.lower()) for name in header[first:]}
    is_scores = roles[:2] == ["onset", "offset"] and any(header[first:]) and not named & describes
    return first if is_scores else None


def unit(header: str) -> float:
    role = _role(header)
    return role[2] if role else 1.0


def fit(rows: Sequence[Row]) -> int:
    """How much the rows look like a label table, to choose among separators."""
    if named := _header(rows)[0]:
        return 100_000 * named
    timed = sum(bool(_times_at(cells)) for _, cells in rows)
    listed = sum(has_audio_suffix(cells[0]) for _, cells in rows)
    return 100 * timed + listed


def from_header(header: list[str], label_column: str | None) -> Layout:
    layout = Layout({}, header=header)
    claims: dict[str, list[tuple[int, int, float]]] = {}
    for column, name in enumerate(header):
        if label_column is not None and folded(name) == folded(label_column):
            claims.setdefault("label", []).append((-1, column, 1.0))
        elif role := _role(name):
            claims.setdefault(role[0], []).append((role[1], column, role[2]))
    if label_column is not None and min(claims.get("label", [(0,)]))[0] >= 0:
        raise EarmarkError(f"there is no column {label_column!r}, only {some(header, 20)}.")
    for key, rivals in claims.items():
        rank, layout.columns[key], layout.units[key] = min(rivals)
        if len(tied := [header[c] for r, c, _ in rivals if r == rank]) > 1:
            remedy = "Choose with --label-column." if key == "label" else "Rename all but one."
            raise EarmarkError(f"each of the columns {some(tied)} could be the {key}. {remedy}")
    columns = layout.columns
    if "offset" in columns:
        columns.pop("length", None)
    if "label" in columns:
        columns.pop("labels", None)
    layout.others = {
        name: column
        for column, name in enumerate(header)
        if column not in columns.values() and name and not re.match(r"_|Unnamed: \d+$", name)
    }
    if ("onset" in columns) != ("offset" in columns or {"onset", "length"} <= set(columns)):
        raise EarmarkError(f"the columns {some(header, 20)} lack an onset or an offset.")
    if "onset" in columns and not {"label", "labels"} & set(columns) and layout.others:
        if len(layout.others) > 1 or "view" not in columns:
            raise EarmarkError(
                f"which of {some(layout.others, 20)} holds the labels? Choose with --label-column."
            )
        columns["label"] = layout.others.popitem()[1]  # The one column that a Raven user added.
    return layout


def _times_at(cells: Sequence[str]) -> list[int]:
    """The first run of two or more numbers."""
    numeric = [is_number(cell) for cell in cells[:8]]
    for first, pair in enumerate(pairwise(numeric)):
        if all(pair):
            return list(range(first, [*numeric, False].index(False, first)))
    return []


def from_content(rows: list[Row]) -> tuple[Layout, list[Row]]:
    """The layout of a table without a header, and its rows without any title."""
    timed = [row for row in rows if row[1][0] != "\\" and _times_at(row[1])]
    if not timed:
        return _without_times(rows)
    sample = [cells for _, cells in timed[:1000]]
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
    elif first and files == [first + 2]:
        columns |= {"label": 0, "recording": first + 2}
    else:
        columns |= {"label": first + 2} | ({"recording": (files or [0])[0]} if first else {})
        if every(first + 3, is_number):
            columns["confidence"] = first + 3
        elif every(first + 3, lambda cell: cell.startswith(("/m/", "/t/", "/g/"))):
            columns["labels"] = columns.pop("label")  # An AudioSet segment list.

    start = rows.index(timed[0])
    for line, cells in rows[:start]:
        if sum(map(bool, cells)) >= max(3, width):
            raise EarmarkError(f"line {line} is neither a known header nor an event. {_ASK}")
    # Above the first event, a row with neither an audio file's name nor a time is a title.
    named = columns.get("recording")
    above = [
        (line, cells)
        for line, cells in rows[:start]
        if has_audio_suffix(cell_at(cells, named))
        or is_number(cell_at(cells, first) or cell_at(cells, first + 1))
    ]
    return Layout(columns), above + rows[start:]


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
