"""Events, the table of references, annotations and detections alike, and operations on their spans.

Time is seconds in every public type, and whole microseconds wherever it is compared.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from earmark.errors import EarmarkError

if TYPE_CHECKING:
    import pandas

SECOND = 1_000_000
HOUR = 3600 * SECOND
LONGEST_SECONDS = 1e8  # Over three years. Microseconds up to here are exact in a float.
NO_THRESHOLD = -np.inf  # As `Events.threshold`: the table holds every event box.
USUAL_THRESHOLD = 0.5
MOST_EXAMPLES = 100  # Beside verdicts, fewer plain labels than this leave other time unknown.
EVENTS_SHOWN = 20  # When a table is printed.
LARGE_OVERRUN = 1.0  # Seconds. An event that runs further past its recording is a mistake.


# Converting and printing times and values.


def microseconds(seconds: ArrayLike) -> np.ndarray:
    """Round seconds to whole microseconds."""
    return np.rint(np.asarray(seconds, np.float64) * SECOND).astype(np.int64)


def are_times(onset: Any, offset: Any) -> Any:
    """Whether an event can have this onset and offset. They are numbers, or arrays of them."""
    return (onset >= 0) & (onset <= offset) & (offset <= LONGEST_SECONDS)


def format_seconds(seconds: float) -> str:
    """Write three decimals, or up to six where they are needed. NaN becomes empty text."""
    text = f"{seconds:.6f}"
    if text.endswith("000"):
        return text[:-3]
    return "" if math.isnan(seconds) else text.rstrip("0")


def format_value(value: Any) -> str:
    """Write a cell of a table. NaN becomes empty text."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.12g}"
    return str(value)


def html_table(title: str, header: list[str], rows: list[list[str]]) -> str:
    """Make a table for a notebook. The cells of `rows` are HTML, which the caller has escaped."""
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return (
        f"<p>{escape(title)}</p><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


# Events: references, annotations and detections are all this one table.


class Event(NamedTuple):
    """One row of `Events`. Times are in seconds, and both are NaN for a weak label."""

    recording: str
    onset: float
    offset: float
    label: str
    confidence: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """A table of events: a reference, several people's annotations, or detections.

    Iterating gives each row as an `Event`. `earmark.read_events`, `from_rows` and `from_pandas`
    make a table, and `write` and `to_pandas` hand it on.

    - `recording`, `onset`, `offset` and `label` are arrays with a value for each row. Times are in
      seconds. A weak label, which holds somewhere in its recording, has NaN for both.
    - `extra` has the further columns, such as `confidence`, `annotator` and `low_hz`.
    - `durations` has every recording that the table covers, those without events too. A length
      that is not known is None.
    - `labels` lists the classes that were looked for.
    - `reviewed` has the spans that someone listened to, for recordings that were not labelled from
      end to end.
    - `annotators` names who listened to each recording, whether or not they marked anything.
    - `threshold` is the lowest that was applied to the confidences, or None if that is not known.

    A table of verdicts has the further column `verdict`. A row with "yes" is an event, "no" says
    that the label is absent in that span, and "unsure" leaves it open. Other time is unknown, so
    every recording is in `reviewed`, perhaps without spans. The exceptions are named in `whole`:
    they were labelled from end to end. `counted()` gives the events alone.
    """

    recording: np.ndarray
    onset: np.ndarray
    offset: np.ndarray
    label: np.ndarray
    extra: Mapping[str, np.ndarray] = field(default_factory=dict)
    durations: Mapping[str, float | None] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    reviewed: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    annotators: Mapping[str, Sequence[str]] = field(default_factory=dict)
    threshold: float | None = None
    whole: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        vars(self).update(  # A frozen class cannot assign to its fields.
            recording=np.asarray(self.recording, object),
            onset=np.asarray(self.onset, np.float64),
            offset=np.asarray(self.offset, np.float64),
            label=np.asarray(self.label, object),
            extra={
                name: np.asarray(column, object if name == "verdict" else None)
                for name, column in self.extra.items()
            },
        )
        columns = (self.recording, self.offset, self.label, *self.extra.values())
        if any(len(column) != len(self) for column in columns):
            raise EarmarkError("The columns of an event table must be equally long.")
        weak = np.isnan(self.onset) & np.isnan(self.offset)
        timed = are_times(self.onset, self.offset)
        if not (weak | timed).all():
            row = int(np.argmin(weak | timed))
            raise EarmarkError(
                f"{self.where(row)}: the event runs from {self.onset[row]} to {self.offset[row]} s."
                f" Times must satisfy 0 <= onset <= offset <= {LONGEST_SECONDS:.0f}."
            )
        unlisted = (name for name in dict.fromkeys(self.recording) if name not in self.durations)
        vars(self).update(
            durations={**self.durations, **dict.fromkeys(unlisted)},
            labels=(*self.labels, *sorted(set(self.label) - set(self.labels))),
        )
        if self.verdict is not None:
            self._check_verdicts(self.verdict)
            unstated = [n for n in self.durations if n not in self.reviewed and n not in self.whole]
            if unstated:
                vars(self).update(reviewed={**self.reviewed, **{name: [] for name in unstated}})

    def _check_verdicts(self, verdicts: np.ndarray) -> None:
        for row, verdict in enumerate(verdicts.tolist()):
            if verdict not in ("yes", "no", "unsure"):
                raise EarmarkError(
                    f"{self.where(row)}: the verdict is {verdict!r:.60}. Give yes, no or unsure."
                )

    @classmethod
    def from_rows(
        cls, rows: Iterable[Sequence[Any]], durations: Mapping[str, float | None] | None = None
    ) -> Events:
        """Make a table from tuples of recording, onset, offset, label and, if wanted, confidence.

        `durations` gives the recordings' lengths, and may name some that have no events.
        """
        events = [Event(*row) for row in rows]
        recording, onset, offset, label, confidence = (
            np.array([event[i] for event in events], object) for i in range(5)
        )
        rated = any(value is not None for value in confidence)
        extra = {"confidence": confidence.astype(float)} if rated else {}
        return cls(recording, onset, offset, label, extra, durations or {})

    @classmethod
    def concatenate(cls, tables: Sequence[Events]) -> Events:
        """Put tables one below the other.

        A column that some of them lack is blank there, but a missing verdict is "yes". A recording
        that any of them leaves partly unknown stays so. Beside verdicts, fewer than 100 other rows
        are taken to be examples, and the rest of their recordings is unknown too.
        """
        if not tables:
            return cls.from_rows([])
        kinds = {name: column.dtype for table in tables for name, column in table.extra.items()}
        extra = {}
        for name, kind in kinds.items():
            blank = "yes" if name == "verdict" else np.nan if kind.kind in "fiu" else ""
            parts = [table.extra.get(name, np.full(len(table), blank)) for table in tables]
            extra[name] = np.concatenate(parts)
        durations: dict[str, float | None] = {}
        annotators: dict[str, dict[str, None]] = {}
        reviewed: dict[str, dict[tuple[float, float], None]] = {}
        for table in tables:
            for name, spans in table.reviewed.items():
                reviewed.setdefault(name, {}).update(dict.fromkeys((a, b) for a, b in spans))
            for name, seconds in table.durations.items():
                durations[name] = seconds or durations.get(name)
            for name, people in table.annotators.items():
                annotators.setdefault(name, {}).update(dict.fromkeys(people))
        whole = durations.keys() - reviewed.keys() if "verdict" in extra else set()
        if any(table.verdict is not None and table.reviewed for table in tables):
            marks = [name for table in tables if table.verdict is None for name in table.recording]
            if len(marks) < MOST_EXAMPLES:
                whole -= set(marks).difference(*(table.whole for table in tables))
        rated = [table for table in tables if len(table) and table.confidence is not None]
        rated = rated or list(tables)
        stated = [table.threshold for table in rated if table.threshold is not None]
        return cls(
            np.concatenate([table.recording for table in tables]),
            np.concatenate([table.onset for table in tables]),
            np.concatenate([table.offset for table in tables]),
            np.concatenate([table.label for table in tables]),
            extra,
            durations,
            tuple(dict.fromkeys(label for table in tables for label in table.labels)),
            {name: list(spans) for name, spans in reviewed.items()},
            {name: tuple(people) for name, people in annotators.items()},
            min(stated) if len(stated) == len(rated) else None,
            frozenset(whole),
        )

    @property
    def recordings(self) -> tuple[str, ...]:
        """The names of all recordings that the table covers, those without events too."""
        return tuple(self.durations)

    @property
    def confidence(self) -> np.ndarray | None:
        """The column of confidences, or None if the table has none."""
        return self.extra.get("confidence")

    @property
    def verdict(self) -> np.ndarray | None:
        """The column of verdicts, or None if the table has none."""
        return self.extra.get("verdict")

    def with_verdict(self, verdict: str) -> Events:
        """Keep the rows with this verdict, and drop that column. A row without one has "yes"."""
        if self.verdict is None:
            return self if verdict == "yes" else self.select(slice(0))
        kept = self.select(self.verdict == verdict)
        extra = {name: column for name, column in kept.extra.items() if name != "verdict"}
        # Someone judged these rows, so they count however low a detector had rated them.
        is_rated = self.confidence is not None and not self.is_thresholded
        return replace(kept, extra=extra, threshold=0.0 if is_rated else self.threshold)

    @property
    def is_thresholded(self) -> bool:
        """Whether the table says that a threshold was applied."""
        return self.threshold is not None and self.threshold > NO_THRESHOLD

    @property
    def default_threshold(self) -> float:
        """The confidence that an event must exceed to count, unless the user gives another."""
        all_count = self.is_thresholded or self.confidence is None or self.verdict is not None
        return NO_THRESHOLD if all_count else USUAL_THRESHOLD

    def counted(self, threshold: float | None = None) -> Events:
        """Keep the events with a confidence over `threshold` or the default one, or with none.

        Of a table of verdicts, only the rows with "yes" are events.
        """
        if self.verdict is not None:
            return self.with_verdict("yes").counted(threshold)
        threshold = self.default_threshold if threshold is None else threshold
        if self.confidence is None or threshold == NO_THRESHOLD:
            return self
        return replace(self.select(~(self.confidence <= threshold)), threshold=threshold)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Every column by its name in a DCASE table. Those that begin with _ are bookkeeping."""
        return {
            "filename": self.recording,
            "onset": self.onset,
            "offset": self.offset,
            "event_label": self.label,
            **{name: column for name, column in self.extra.items() if not name.startswith("_")},
        }

    def spans(self) -> np.ndarray:
        """Return rows of onset and offset in whole microseconds. A weak label's are both 0."""
        return microseconds(np.nan_to_num(np.column_stack([self.onset, self.offset])))

    def extents(self) -> np.ndarray:
        """Return rows of onset and offset in seconds. A weak label spans any recording."""
        offset = np.nan_to_num(self.offset, nan=LONGEST_SECONDS)
        return np.column_stack([np.nan_to_num(self.onset), offset])

    def where(self, row: int) -> str:
        """Name a row for a message: by its file and line, if it was read from one."""
        if "_file" in self.extra and self.extra["_file"][row]:
            return f"{self.extra['_file'][row]}, {self.extra['_place'][row]}"
        return f"event {row + 1} ({self.label[row]!r} in {self.recording[row]!r})"

    def select(self, rows: Any, durations: Mapping[str, float | None] | None = None) -> Events:
        """Keep the rows that a mask, a slice or indices pick, such as `events.label == "dog"`.

        The result covers the same recordings, unless you give other `durations`.
        """
        return Events(
            self.recording[rows],
            self.onset[rows],
            self.offset[rows],
            self.label[rows],
            {name: column[rows] for name, column in self.extra.items()},
            self.durations if durations is None else durations,
            self.labels,
            self.reviewed,
            self.annotators,
            self.threshold,
            self.whole,
        )

    def within(self, recordings: Container[str]) -> Events:
        """Keep only these recordings, with their events and all that is known about them."""
        rows = np.array([name in recordings for name in self.recording], bool)
        kept = self.select(rows, {n: s for n, s in self.durations.items() if n in recordings})
        return replace(
            kept,
            reviewed={n: spans for n, spans in self.reviewed.items() if n in recordings},
            annotators={n: people for n, people in self.annotators.items() if n in recordings},
        )

    def renamed(self, recordings: Mapping[str, str], labels: Mapping[str, str]) -> Events:
        """Rename the recordings and labels that the mappings have, from old name to new."""
        return Events(
            np.array([recordings.get(name, name) for name in self.recording], object),
            self.onset,
            self.offset,
            np.array([labels.get(name, name) for name in self.label], object),
            self.extra,
            {recordings.get(name, name): seconds for name, seconds in self.durations.items()},
            tuple(dict.fromkeys(labels.get(name, name) for name in self.labels)),
            {recordings.get(name, name): spans for name, spans in self.reviewed.items()},
            {recordings.get(name, name): people for name, people in self.annotators.items()},
            self.threshold,
            frozenset(recordings.get(name, name) for name in self.whole),
        )

    def reviewed_shares(self) -> np.ndarray:
        """Measure how much of each row lies in time that was reviewed, from 0 to 1."""
        shares, spans = np.ones(len(self)), microseconds(self.extents())
        spans[:, 1] = np.maximum(spans[:, 1], spans[:, 0] + 1)  # A point is in or out.
        for name, rows in self.rows_by_recording().items():
            if name in self.reviewed:
                reviewed = joined(microseconds(np.reshape(self.reviewed[name], (-1, 2))))
                shares[rows] = covered(spans[rows], reviewed) / np.diff(spans[rows])[:, 0]
        return shares

    def rows_by_recording(self) -> dict[str, list[int]]:
        """List the indices of each recording's events. One without events has an empty list."""
        rows: dict[str, list[int]] = {name: [] for name in self.durations}
        for row, name in enumerate(self.recording):
            rows[name].append(row)
        return rows

    def by_recording(self) -> Iterator[tuple[str, Events]]:
        """Yield each recording's name and a table of its events, which may be empty."""
        for name, rows in self.rows_by_recording().items():
            own = self.select(rows, {name: self.durations[name]})
            if self.reviewed:
                spans = {name: self.reviewed[name]} if name in self.reviewed else {}
                own = replace(own, reviewed=spans)
            yield name, own

    def __len__(self) -> int:
        return len(self.onset)

    def __iter__(self) -> Iterator[Event]:
        confidence = [None] * len(self) if self.confidence is None else self.confidence.tolist()
        times = self.onset.tolist(), self.offset.tolist()
        return map(Event, self.recording, *times, self.label, confidence, strict=True)

    def __getitem__(self, row: int) -> Event:
        return next(iter(self.select([row], {})))

    def __repr__(self) -> str:
        lines = [f"Events: {len(self)} in {len(self.durations)} recording(s)"]
        for row, event in enumerate(self.select(slice(EVENTS_SHOWN))):
            rating = "" if event.confidence is None else f"  {event.confidence:.2f}"
            rating += "" if self.verdict is None else f"  {self.verdict[row]}"
            times = f"{event.onset:9.3f} {event.offset:9.3f}"
            lines.append(f"  {event.recording} {times}  {event.label}{rating}")
        if len(self) > EVENTS_SHOWN:
            lines.append("  ...")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        columns = self.select(slice(EVENTS_SHOWN), {}).columns
        rows = [
            [escape(format_value(round(v, 3) if isinstance(v, float) else v)) for v in row]
            for row in zip(*(column.tolist() for column in columns.values()), strict=True)
        ]
        title = f"{len(self)} event(s) in {len(self.durations)} recording(s)"
        if len(self) > EVENTS_SHOWN:
            title += f": the first {EVENTS_SHOWN}"
        return html_table(title, list(columns), rows)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a DataFrame with DCASE's columns. Its `attrs` keep what else the table knows."""
        import pandas

        frame = pandas.DataFrame(self.columns)
        frame.attrs = {
            "durations": dict(self.durations),
            "reviewed": dict(self.reviewed),
            "annotators": dict(self.annotators),
            "threshold": self.threshold,
            "whole": sorted(self.whole),
        }
        return frame

    @staticmethod
    def from_pandas(frame: "pandas.DataFrame") -> Events:
        """Read a DataFrame whose columns are named as in any label table that Earmark reads."""
        from earmark.formats.tables import from_frame

        return from_frame(frame)

    def write(
        self,
        path: str | Path,
        format: str | None = None,
        *,
        overwrite: bool = False,
        audio: str | Path | None = None,
    ) -> None:
        """Write the table in `format`, or in the one that the file's name implies.

        Only a file that Earmark wrote and nobody edited is replaced, unless `overwrite` is set.
        `audio` is the folder of recordings, whose paths Raven and Label Studio need.
        """
        from earmark.formats.writing import write_events

        write_events(self, Path(path), format, overwrite, None if audio is None else Path(audio))


# The time spans of events: merging and measuring overlaps, and making soft labels hard.


def union(
    group: np.ndarray, onset: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that open and that close each run of spans that overlap or touch.

    Only spans with the same number in `group` are merged. `joined` and `merged` are built on this.
    """
    opens, closes = np.lexsort((onset, group)), np.lexsort((offset, group))
    # If the next span opens after as many have closed as have opened, none is left open.
    first = np.ones(len(group), bool)
    first[1:] = (group[opens[1:]] != group[opens[:-1]]) | (onset[opens[1:]] > offset[closes[:-1]])
    return opens[first], closes[np.roll(first, -1)]


def joined(spans: np.ndarray) -> np.ndarray:
    """Sort rows of onset and offset, and merge those that overlap or touch."""
    opens, closes = union(np.zeros(len(spans)), spans[:, 0], spans[:, 1])
    return np.column_stack([spans[opens, 0], spans[closes, 1]])


def covered(spans: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Measure how much of each span lies within `by`, whose spans must be `joined`."""
    if not len(by):
        return np.zeros(len(spans), spans.dtype)
    onset, lengths = by[:, 0], np.diff(by)[:, 0]
    last = (np.searchsorted(onset, spans, "right") - 1).clip(0)
    before = (np.cumsum(lengths) - lengths)[last] + (spans - onset[last]).clip(0, lengths[last])
    return np.diff(before)[:, 0]


def merged(events: Events, *, by_annotator: bool = False) -> Events:
    """Make one event of each run of a label's events that overlap or touch in a recording.

    It keeps the further columns of the run's first event. Weak labels stay, once each.
    """
    columns = [events.recording, events.label, np.isnan(events.onset)]
    if by_annotator and "annotator" in events.extra:
        columns.append(events.extra["annotator"])
    if events.verdict is not None:
        columns.append(events.verdict)
    numbers: dict[tuple, int] = {}
    keys = zip(*columns, strict=True)
    group = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    onset, offset = events.spans().T
    opens, closes = union(group, onset, offset)
    order = np.argsort(opens)
    return replace(events.select(opens[order]), offset=events.offset[closes[order]])


def spans_by_recording(reviewed: Events) -> dict[str, list[tuple[float, float]]]:
    """Turn a label file of reviewed time into the form that `Events.reviewed` has."""
    if reviewed.verdict is not None:
        return {name: list(spans) for name, spans in reviewed.reviewed.items()}
    if np.isnan(reviewed.onset).any():
        raise EarmarkError("Every reviewed span needs an onset and an offset.")
    return {name: [(e.onset, e.offset) for e in rows] for name, rows in reviewed.by_recording()}


def reviewed_except(events: Events, doubts: Events) -> dict[str, list[tuple[float, float]]]:
    """The time that was reviewed in `events`, less that of the rows in `doubts`."""
    reviewed = {name: list(spans) for name, spans in events.reviewed.items()}
    for name, rows in doubts.rows_by_recording().items():
        if not rows or name not in events.durations:
            continue
        spans = reviewed.get(name, [(0, events.durations[name] or LONGEST_SECONDS)])
        stretches = joined(np.reshape(spans, (-1, 2)).astype(float))
        holes = joined(doubts.extents()[rows])
        edges = np.union1d(stretches, holes)
        pieces = np.column_stack([edges[:-1], edges[1:]])
        half = np.diff(pieces)[:, 0] / 2  # Each piece lies wholly in or out of either.
        pieces = pieces[(covered(pieces, stretches) > half) & (covered(pieces, holes) < half)]
        reviewed[name] = [(onset, offset) for onset, offset in joined(pieces).tolist()]
    return reviewed


def without_unjudged(events: Events) -> Events:
    """Leave out the recordings of which a table of verdicts knows nothing."""
    unknown = {name for name, spans in events.reviewed.items() if not len(spans)}
    unknown -= set(events.recording[events.extra["verdict"] != "unsure"])
    return events.within(events.durations.keys() - unknown)


def hardened(events: Events, threshold: float = USUAL_THRESHOLD) -> Events:
    """Keep what has a confidence over `threshold`, or none, and join what then touches."""
    if events.confidence is None or events.verdict is not None:  # Verdicts are hard already.
        return events
    kept = merged(events.counted(threshold), by_annotator=True)
    extra = {name: column for name, column in kept.extra.items() if name != "confidence"}
    return replace(kept, extra=extra, threshold=None)
