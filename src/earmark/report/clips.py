"""Each event as a short file of its own, to review by ear."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from earmark.audio import read_excerpts, read_rate
from earmark.cores import in_threads
from earmark.errors import AudioError, EarmarkError
from earmark.events import Events
from earmark.files import new_folder
from earmark.names import output_stems, without_audio_suffix
from earmark.wav import write_wav

LONGEST = 600.0  # Seconds. A longer event is cut there.


def _plain(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip(".-")[-60:] or "_"


def write_clips(
    files: Mapping[str, Path], events: Events, output: Path, pad: float
) -> tuple[int, list[str]]:
    """A folder for each label, and `clips.csv`. Gives the count, and what could not be read."""
    if np.isnan(events.onset).any():
        raise EarmarkError("A weak label has no times, so it cannot be cut out.")
    events = events.select(np.argsort(events.onset, kind="stable"))
    wanted = [
        f"{_plain(e.label)}/{_plain(without_audio_suffix(e.recording))}_{e.onset:.3f}_{row}.wav"
        for row, e in enumerate(events)
    ]
    names = np.array([f"{stem}.wav" for stem in output_stems(wanted).values()], object)
    events = replace(events, extra={**events.extra, "clip": names})

    def cut(item: tuple[str, Events]) -> Events | str:
        path, own = files[item[0]], item[1]
        try:
            rate = read_rate(path)
            ends = np.minimum(own.offset, own.onset + LONGEST) + pad
            spans = np.rint(np.column_stack([(own.onset - pad).clip(0), ends]) * rate).astype(int)
            for name, samples in zip(
                own.extra["clip"], read_excerpts(path, rate, spans), strict=True
            ):
                write_wav(draft / name, samples, rate)
        except AudioError as error:
            return str(error)
        return own

    with new_folder(output) as draft:
        done = list(in_threads(cut, (item for item in events.by_recording() if len(item[1]))))
        table = Events.concatenate([own for own in done if isinstance(own, Events)])
        table.write(draft / "clips.csv")
    return len(table), [own for own in done if isinstance(own, str)]
