"""Decoding folders of clips into a bank."""

from pathlib import Path

from earmark.audio import read_audio
from earmark.errors import EarmarkError, some
from earmark.formats.side_tables import read_metadata
from earmark.names import find_recordings, match_recordings
from earmark.synthesis.bank import Bank, Clip


def read_bank(events: Path, backgrounds: Path | None, sample_rate: int) -> Bank:
    """`events` has a subfolder for each label.

    A `credits.tsv` beside them may give each clip's `source`, and one among the backgrounds the
    labels that each `likely_holds`.
    """
    files = _files(events)
    if loose := [name for name in files if "/" not in name]:
        raise EarmarkError(f"In {events}, move {some(loose)} into the subfolder of a label.")
    sources = _credited(events, files, "source")
    clips = [
        Clip(read_audio(path, sample_rate), (name.split("/")[0],), sources.get(name) or name)
        for name, path in files.items()
    ]
    files = _files(backgrounds) if backgrounds else {}
    holds = _credited(backgrounds, files, "likely_holds") if backgrounds else {}
    beds = [
        Clip(
            read_audio(path, sample_rate),
            tuple(map(str.strip, holds.get(name, "").split(","))),
            name,
        )
        for name, path in files.items()
    ]
    return Bank(clips, beds, sample_rate)


def _files(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise EarmarkError(f"The recipe needs the folder {folder}, which does not exist.")
    return dict(sorted(find_recordings([folder]).items()))


def _credited(folder: Path, files: dict[str, Path], column: str) -> dict[str, str]:
    credits = folder / "credits.tsv"
    values = read_metadata(credits, column, required=False) if credits.is_file() else {}
    return {name: ",".join(values[row]) for name, row in match_recordings(files, values).items()}
