"""Writing events: the formats, and the choice between one file and a file a recording."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from earmark.errors import EarmarkError
from earmark.events import Events
from earmark.files import OutputFolder, writing
from earmark.formats import audacity, event_table, json_table, label_studio, raven
from earmark.names import output_stems


class Format(NamedTuple):
    suffix: str
    writer: Callable[[Events, TextIO], None]
    one_recording: bool = False
    needs_times: bool = False
    continuer: Callable[[Events, TextIO], None] | None = None  # Adds rows to what was written.

    def check(self, recordings: Collection[str]) -> None:
        if self.one_recording and len(recordings) > 1:
            raise EarmarkError(
                f"An Audacity label file holds one recording, and there are {len(recordings)}. "
                "Write to a folder with -o DIR/, or choose another --format."
            )

    def write(self, events: Events, file: TextIO) -> None:
        self.check(events.durations)
        for row in np.flatnonzero(np.isnan(events.onset) & self.needs_times)[:1]:
            raise EarmarkError(
                f"{events.where(row)}: a weak label has no times, which this format needs. "
                "Choose tsv, csv or json."
            )
        self.writer(events, file)


def _table(suffix: str, separator: str) -> Format:
    writer = partial(event_table.write, separator=separator)
    return Format(suffix, writer, continuer=partial(writer, header=False))


# Longer suffixes come before those that they end with.
FORMATS = {
    "tsv": _table(".tsv", "\t"),
    "csv": _table(".csv", ","),
    "label-studio": Format(".label-studio.json", label_studio.write),
    "json": Format(".json", json_table.write),
    "raven": Format(".selections.txt", raven.write, needs_times=True),
    "audacity": Format(".txt", audacity.write, one_recording=True, needs_times=True),
}


def choose_format(name: str | None, path: Path | None = None) -> Format:
    """The format called `name`, or else the one that a file's name implies, or else TSV."""
    if name is not None:
        if name.lower() not in FORMATS:
            raise EarmarkError(f"There is no format {name!r}. Choose from {', '.join(FORMATS)}.")
        return FORMATS[name.lower()]
    if path is None or not path.suffix:
        return FORMATS["tsv"]
    for form in FORMATS.values():
        if path.name.lower().endswith(form.suffix):
            return form
    raise EarmarkError(
        f"The name {path.name!r} implies no format. End it with .tsv, .csv, .json, .txt (Audacity) "
        "or .selections.txt (Raven), or give --format."
    )


def write_events(events: Events, path: Path, format: str | None = None) -> None:
    form = choose_format(format, path)
    with writing(path) as file:
        form.write(events, file)


class EventFolder:
    """One label file a recording, in subfolders that mirror the recordings' names."""

    def __init__(self, folder: Path, recordings: Iterable[str], form: Format) -> None:
        self.names = {name: stem + form.suffix for name, stem in output_stems(recordings).items()}
        self.folder = OutputFolder(folder, self.names.values())
        self._format = form

    def write(self, events: Events, key: str = "") -> None:
        for recording, own in events.by_recording():
            with self.folder.writing(self.names[recording], key) as file:
                self._format.write(own, file)
