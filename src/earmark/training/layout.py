"""The sources in a data folder, going by how it is laid out."""

import logging
import re
from pathlib import Path

from earmark.detection.manifest import MANIFEST
from earmark.errors import EarmarkError, some
from earmark.events import Events
from earmark.formats.reading import LABEL_SUFFIXES, implied_name, is_not_labels, read_table
from earmark.formats.score_table import is_score_file
from earmark.formats.side_tables import is_metadata
from earmark.names import files_under, find_recordings, folded
from earmark.synthesis.folder import RECORD
from earmark.training.listings import Listing, labelled_listing, paired, read_listing
from earmark.training.recipe import DataSettings, SourceSettings
from earmark.training.workspace import RUN

UNLABELLED_SHARE = 0.25
_BACKGROUNDS = {"background", "backgrounds", "noise", "negative", "negatives", "background_noise"}
_LABELS = re.compile(r"label|annot|event|selection", re.IGNORECASE)
_NO_CLASS = {"audio", "recordings", "wav", "wavs", "data", "train", "test", "clips"}

log = logging.getLogger("earmark")


def find_sources(data: Path, settings: DataSettings) -> list[Listing]:
    if not data.is_dir():
        raise EarmarkError(f"{data} is not a folder. Give the folder that holds audio and labels.")
    if (data / settings.bank).is_dir():
        own = settings.model_dump(include={"bank", "backgrounds", "others"})
        return [read_listing("bank", SourceSettings(**own), data)]
    files = find_recordings([data])
    if (data / RECORD).exists():  # From `earmark synth`, whose stems are no recordings.
        files = {name: path for name, path in files.items() if not name.startswith("stems/")}
    if not (tables := _label_tables(data, files, settings)):
        return [_clip_folders(data, files)]
    events, missing = paired(tables, files)
    if not len(events):
        named = (n for name, table in tables.values() for n in table.durations or [name])
        raise EarmarkError(
            f"No event belongs to a recording. The labels name {some(named)}, and the audio is "
            f"{some(files)}. Name each label file like its recording, or add a filename column."
        )
    if missing:
        log.warning("%d labelled recording(s) have no audio, and are left out.", missing)
    own = settings.model_dump(include={"reviewed", "partial_labels", "combine"})
    source = SourceSettings(
        **own, separate=True, event_share=0.5, noise_share=0.25, share=1 - UNLABELLED_SHARE
    )
    labelled = {name: path for name, path in files.items() if name in events.durations}
    listings = [labelled_listing("labelled", source, labelled, events, data)]
    if rest := {name: path for name, path in files.items() if name not in labelled}:
        log.info("%d recording(s) have no labels. They count as unlabelled, not empty.", len(rest))
        listings.append(Listing("unlabelled", SourceSettings(share=UNLABELLED_SHARE), rest))
    return listings


def _label_tables(
    data: Path, files: dict[str, Path], settings: DataSettings
) -> dict[Path, tuple[str, Events]]:
    """A list of recordings without any event, such as their durations, does not label them."""
    found = dict(files_under(data, LABEL_SUFFIXES))
    models = {path.parent for path in found.values() if path.name == MANIFEST}
    models |= {path.parent.parent for path in found.values() if path.match(RUN)}
    audio = {folded(path.stem) for path in files.values()}
    spans = settings.reviewed and (data / settings.reviewed).resolve()
    tables = {}
    for name, path in found.items():
        is_named = bool({folded(path.stem), folded(Path(implied_name(name)).name)} & audio)
        is_other = not is_named and (is_not_labels(path) or path.resolve() == spans)
        if is_other or not models.isdisjoint(path.parents) or is_score_file(path):
            continue
        try:
            implied, table = read_table(name, path, settings.label_column)
        except EarmarkError as error:
            if not is_named and path.suffix.lower() in (".tsv", ".csv") and is_metadata(path):
                continue
            if is_named or path.suffix.lower() in (".tsv", ".csv") or _LABELS.search(name):
                raise
            log.warning("Not used as labels: %s", error)
            continue
        if len(table) or (is_named and len(table.durations) < 2):
            tables[path] = implied, table
    return tables


def _clip_folders(data: Path, files: dict[str, Path]) -> Listing:
    folders = sorted({name.split("/")[0] for name in files if "/" in name})
    beds = [name for name in folders if folded(name).strip("_") in _BACKGROUNDS]
    if len(folders) < 2 or _NO_CLASS & set(map(folded, folders)):
        raise EarmarkError(
            f"{data} has no labels. Put a label file beside each recording, or one table beside "
            "them all, or the clips of each class in a folder of its own."
        )
    log.info("There are no label files, so each subfolder is a class of clips.")
    return read_listing("clips", SourceSettings(bank=".", backgrounds=next(iter(beds), None)), data)
