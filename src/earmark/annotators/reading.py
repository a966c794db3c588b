"""Reading labels that several people saved apart."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from earmark.annotators.panels import text_column
from earmark.errors import EarmarkError
from earmark.events import Events
from earmark.formats.reading import read_events
from earmark.names import has_audio_suffix, match_labels, match_recordings


def read_opinions(paths: Sequence[Path], **reading: Any) -> Events:
    """Rows that name no annotator are by the file or folder that they came from.

    The names of recordings and labels follow the first spelling met.
    """
    tables = [read_events(path, **reading) for path in paths]
    # alice.txt and bob.txt name no recording, so they can only be about the same one.
    unnamed = all(
        path.is_file() and len(own.durations) == 1 and path.name.startswith(own.recordings[0])
        for path, own in zip(paths, tables, strict=True)
    ) and not any(has_audio_suffix(name) for own in tables for name in own.durations)
    everything = Events.from_rows([])
    for path, own in zip(paths, tables, strict=True):
        names = match_recordings(own.durations, everything.durations)
        if unnamed:
            names = {own.recordings[0]: tables[0].recordings[0]}
        labels = match_labels(own.labels, everything.labels)
        who = np.array([name or str(path) for name in text_column(own, "annotator")], object)
        own = replace(own.renamed(names, labels), extra={**own.extra, "annotator": who})
        everything = Events.concatenate([everything, own])
    if len(paths) < 2 and len(set(everything.extra["annotator"])) < 2:
        raise EarmarkError(
            "These labels are by one annotator. Add an annotator column, or give a file or folder "
            "for each annotator."
        )
    return everything
