"""A user's verdicts as one plain table, and what a random sample of them says about a detector.

The table on disk is the only state. Each change reads it, and replaces it under a lock, so any
number of tabs and servers can share it, and any of them can be killed.
"""

import csv
import hashlib
import io
import logging
import os
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from filelock import FileLock
from pydantic import ConfigDict, Field, field_validator, model_validator

from earmark.errors import EarmarkError, some
from earmark.events import (
    LONGEST_SECONDS,
    Event,
    Events,
    covered,
    format_seconds,
    joined,
    microseconds,
)
from earmark.files import PathLike, remove_drafts, writing
from earmark.formats.reading import combine, counted, read_events, read_label_files
from earmark.formats.records import VERDICTS
from earmark.formats.text import read_text
from earmark.metrics.inputs import as_events
from earmark.names import match_labels, match_recordings
from earmark.settings import EventsLike, Settings

TABLE = "verdicts.tsv"
LEVEL = 0.95  # Of the intervals.
log = logging.getLogger("earmark")


# The table.


class Row(Settings):
    """One row of the table. Columns that the user added to it are kept."""

    model_config = ConfigDict(extra="allow")

    filename: str = Field(min_length=1)
    onset: float | None = Field(ge=0)  # A recording that was reviewed as a whole has no times.
    offset: float | None = Field(le=LONGEST_SECONDS)
    event_label: str
    verdict: Literal["yes", "no", "unsure", "reviewed"]
    # Who proposed the span. A suggestion is "queued" until it is judged.
    origin: Literal["", "mark", "detection", "suggestion", "queued"] = ""
    sample: str = ""  # The key of the detections from which it was drawn at random, if it was.
    id: str = ""  # A verdict on a detection has the detection's, even once its edges are moved.

    @field_validator("onset", "offset")
    @classmethod
    def _as_written(cls, seconds: float | None) -> float | None:
        return seconds and round(seconds, 6)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.onset is None or self.offset is None:
            if self.onset != self.offset or self.verdict != "reviewed":
                raise ValueError("it needs an onset and an offset")
        elif self.offset < self.onset:
            raise ValueError("the offset is before the onset")
        if bool(self.event_label.strip()) == (self.verdict == "reviewed"):
            raise ValueError("a reviewed stretch has no label, and every other row has one")
        return self

    def cells(self) -> dict[str, object]:
        times = {"onset": self.onset, "offset": self.offset}
        return dict(self) | {k: "" if t is None else format_seconds(t) for k, t in times.items()}


class Change(Settings):
    """A row as the page last saw it, and as it is to be. None stands for no row."""

    id: str = Field(min_length=1)
    before: Row | None
    after: Row | None


class ConflictError(EarmarkError):
    """A row was changed elsewhere after the page had read it."""


def usual_folder(audio: Path) -> Path:
    """Where the verdicts on a recording or a folder go, unless the user chooses otherwise."""
    whole = audio.resolve() if audio.name in ("", "..") else audio
    return whole.with_name(f"{whole.name}.labels")


class Table:
    """The file `verdicts.tsv` in a folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / TABLE
        self._lock = folder / ".verdicts.lock"

    def version(self) -> str:
        """A text that changes whenever the table does."""
        return key_of(self.path.read_bytes() if self.path.exists() else b"")

    def rows(self) -> dict[str, Row]:
        """Read the rows, by their ids. One that was added by hand gets an id here."""
        if not self.path.exists():
            return {}
        reader = csv.DictReader(io.StringIO(read_text(self.path)), delimiter="\t", restval="")
        if not set(Row.model_fields) <= set(reader.fieldnames or ()):
            raise EarmarkError(
                f"{self.path} is not a table that `earmark review` wrote, so it is left as it is. "
                "Choose another folder with --labels."
            )
        rows: dict[str, Row] = {}
        for cells in reader:
            cells["verdict"] = VERDICTS.get(cells["verdict"].strip().lower(), cells["verdict"])
            cells |= {time: cells[time] or None for time in ("onset", "offset")}
            if cells["origin"] == "queued" and cells["verdict"] != "unsure":  # Judged by hand.
                cells["origin"] = "suggestion"
            while not cells["id"] or cells["id"] in rows:
                cells["id"] = key_of(cells)
            rows[cells["id"]] = Row.parse(cells, f"{self.path}, line {reader.line_num}")
        return rows

    @contextmanager
    def editing(self) -> Iterator[dict[str, Row]]:
        """Give the rows to change. They are on the disk when the block has ended."""
        with FileLock(self._lock):
            remove_drafts([self.path])
            rows = self.rows()
            yield rows
            ordered = sorted(rows.values(), key=lambda row: (row.filename, row.onset or 0))
            table = [row.cells() for row in ordered]
            header = dict.fromkeys([*Row.model_fields, *(name for row in table for name in row)])
            with writing(self.path) as file:
                writer = csv.DictWriter(file, list(header), delimiter="\t", lineterminator="\n")
                writer.writeheader()
                writer.writerows(table)
                file.flush()
                os.fsync(file.fileno())

    def apply(self, changes: Iterable[Change]) -> None:
        """Make all of the changes, or none if one would replace work that the page has not seen."""
        with self.editing() as rows:
            for change in changes:
                if _filled(rows.pop(change.id, None)) != _filled(change.before):
                    raise ConflictError(
                        "That event was changed in another tab. It is now shown as it is."
                    )
                if change.after:
                    rows[change.id] = change.after.model_copy(update={"id": change.id})

    def queue(self, suggestions: Events) -> None:
        """Put these in place of the suggestions that nobody has judged."""
        with self.editing() as rows:
            for key in [key for key, row in rows.items() if row.origin == "queued"]:
                del rows[key]
            for event in suggestions:
                row = Row(
                    filename=event.recording,
                    onset=event.onset,
                    offset=event.offset,
                    event_label=event.label,
                    verdict="unsure",
                    origin="queued",
                    id=id_of(event),
                )
                rows.setdefault(row.id, row)


def _filled(row: Row | None) -> dict[str, object]:
    return {name: value for name, value in row or () if value != ""}


def key_of(thing: object) -> str:
    """A short digest. It begins with a letter, or a spreadsheet might take it for a number."""
    content = thing if isinstance(thing, bytes) else ascii(thing).encode()
    return f"k{hashlib.blake2b(content, digest_size=7).hexdigest()}"


def id_of(event: Event) -> str:
    return key_of((event.recording, round(event.onset, 6), round(event.offset, 6), event.label))


# The detections that are left after a review.


class Checked(NamedTuple):
    """How many events of one label a person confirmed, rejected, or has not judged."""

    confirmed: int
    rejected: int
    unchecked: int


def read_with_verdicts(
    events: PathLike | Events, verdicts: EventsLike | None, audio: Path | None
) -> tuple[Events, Events | None]:
    """Read events and their verdicts: those given, those among them, or those beside `audio`."""
    judged = None
    if not isinstance(events, str | os.PathLike) or not Path(events).is_dir():
        table = as_events(events, "detections")
    else:
        files = read_label_files([Path(events)], "detections")
        plain = [file for file in files if file.events.verdict is None]
        among = {file.path for file in files if file.events.verdict is not None}
        among |= set(Path(events).rglob(TABLE))  # Beside detections, other files are passed over.
        table = combine(plain or files)
        judged = read_events(sorted(among)) if among and plain else None
    if table.verdict is not None and verdicts is None:
        return table, None
    if verdicts is None and judged is None and audio and (usual_folder(audio) / TABLE).is_file():
        verdicts = usual_folder(audio) / TABLE
        log.info("The verdicts in %s apply.", verdicts)
    if verdicts is not None:
        judged = as_events(verdicts, "labels")
        if judged.verdict is None:
            raise EarmarkError("The table of verdicts has no column verdict.")
    return table, judged


def after_verdicts(
    events: Events, verdicts: Events | None, threshold: float | None
) -> tuple[Events, dict[str, Checked]]:
    """Return the events that count, and for each label how many of them were checked.

    A detection gives way to a yes or a no on itself, or on most of its time. In a reviewed stretch,
    one that has no verdict is rejected. Every yes counts, with the edges that it was given.
    """
    found = counted(events, threshold)
    if events.verdict is not None:
        yes, no = found, events.with_verdict("no")
        unchecked = found.select(slice(0))
    elif verdicts is None:
        yes = no = found.select(slice(0))
        unchecked = found
    else:
        pairs = match_recordings(verdicts.durations, found.durations, given_together=True)
        if verdicts.durations and not pairs:
            log.warning("The verdicts are about other recordings: %s.", some(verdicts.durations))
        verdicts = verdicts.within(pairs).renamed(
            pairs, match_labels(verdicts.labels, found.labels)
        )
        yes = verdicts.with_verdict("yes")
        is_confirmed, is_denied, is_doubted = (
            _is_among(found, verdicts.with_verdict(word)) for word in ("yes", "no", "unsure")
        )
        unknown: dict[str, Sequence[tuple[float, float]]] = {
            name: [] for name in found.durations if name not in verdicts.durations
        }
        is_reviewed = (
            replace(found, reviewed={**verdicts.reviewed, **unknown}).reviewed_shares() > 0.5
        )
        is_rejected = ~is_confirmed & (is_denied | (is_reviewed & ~is_doubted))
        no, unchecked = found.select(is_rejected), found.select(~is_confirmed & ~is_rejected)
        found = Events.concatenate([unchecked, yes])
        log.info(
            "%d events are confirmed and %d unchecked. %d were rejected, and are left out.",
            *map(len, (yes, unchecked, no)),
        )
    counts = [Counter(part.label) for part in (yes, no, unchecked)]
    return found, {label: Checked(*(count[label] for count in counts)) for label in found.labels}


def _is_among(events: Events, judged: Events) -> np.ndarray:
    """Which events have a row in `judged`, or lie mostly within its rows of their label."""
    ids = set(judged.extra.get("id", ()))
    is_among = np.array([id_of(event) in ids for event in events], bool)
    rows, spans = events.rows_by_recording(), microseconds(events.extents())
    spans[:, 1] = np.maximum(spans[:, 1], spans[:, 0] + 1)  # A point is in or out.
    for name, own in judged.by_recording():
        here = np.array(rows[name], int)
        for label in set(own.label):
            alike = here[events.label[here] == label]
            within = covered(spans[alike], joined(microseconds(own.extents()[own.label == label])))
            is_among[alike] |= 2 * within > np.diff(spans[alike])[:, 0]
    return is_among


# The random sample.
#
# A table of detections has one random order, and they are drawn in that order. The sample is the
# start of it, up to the first detection that was not judged as a draw. So no event can be skipped,
# and none that the user picked gets in, unless it is drawn too and judged again.


class Estimate(NamedTuple):
    """What the sample says about one label. Each interval is a low and a high end."""

    label: str
    detections: int
    judged: int
    precision: float | None  # None if every answer was "unsure".
    precision_interval: tuple[float, float]
    corrected: int | None  # How many of the detections are right.
    corrected_interval: tuple[int, int]


class Detections:
    """The events to judge, by their ids. Only a detector's whole output `is_population`."""

    def __init__(self, events: Events, is_population: bool = True) -> None:
        by_id = {id_of(event): event for event in events}
        # Verdicts that taught a detector must not count for it, so each table has its own sample.
        self.key = key_of(sorted(by_id))
        order = sorted(by_id, key=lambda own: key_of(f"{self.key}{own}".encode()))
        self.events = {own: by_id[own] for own in order}
        self.is_population = is_population
        self.threshold = max(0.0, events.default_threshold)

    def sample(
        self, rows: Mapping[str, Row], threshold: float, label: str | None = None
    ) -> tuple[str | None, list[Estimate]]:
        """Return the id to judge next, of one label or of any, and each label's estimate."""
        if not self.is_population:
            return None, []
        answers = {own: row.verdict for own, row in rows.items() if row.sample == self.key}
        by_label, drawn = defaultdict(list), None
        for own, event in self.events.items():
            is_under = event.confidence is not None and threshold and event.confidence <= threshold
            if not is_under and label in (None, event.label):
                by_label[event.label].append(own)
                drawn = drawn or (None if own in answers else own)
        estimates = []
        for name, order in sorted(by_label.items()):
            if verdicts := [answers[own] for own in takewhile(answers.__contains__, order)]:
                estimates.append(estimate(name, len(order), verdicts))
        return drawn, estimates


def estimate(label: str, total: int, verdicts: Sequence[str]) -> Estimate:
    """Give the exact interval of a draw without replacement. It is a point if all are drawn.

    An "unsure" counts as wrong for the low end, and as right for the high end.
    """
    from scipy.stats import hypergeom

    size, yes, no, tail = len(verdicts), verdicts.count("yes"), verdicts.count("no"), 1 - LEVEL

    def fewest(seen: int) -> int:
        """The fewest of a kind among all detections, with which so many could well be drawn."""
        counts = range(total + 1)
        return bisect_left(counts, tail / 2, key=lambda n: hypergeom.sf(seen - 1, total, n, size))

    low, high = fewest(yes), total - fewest(no)
    precision = yes / (yes + no) if yes + no else None
    count = None if precision is None else round(precision * total)
    return Estimate(label, total, size, precision, (low / total, high / total), count, (low, high))
