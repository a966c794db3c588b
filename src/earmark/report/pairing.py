"""Events together with the audio that they are about."""

import logging
from collections.abc import Mapping
from pathlib import Path

from earmark.errors import EarmarkError, some
from earmark.events import Events
from earmark.names import has_audio_suffix, pair_names


def by_audio_names(events: Events, files: Mapping[str, Path], what: str) -> Events:
    """Only the recordings that have audio, named as `files` names them."""
    pairs = pair_names(events.durations, files)
    alone = len(files) == len(events.durations) == 1
    if alone and not pairs and not has_audio_suffix(events.recordings[0]):  # An Audacity file.
        pairs = {events.recordings[0]: next(iter(files))}
    if not pairs and events.durations:
        raise EarmarkError(
            f"The {what} name {some(events.durations)}, but the audio is {some(files)}."
        )
    if lost := [name for name in events.durations if name not in pairs]:
        logging.getLogger("earmark").warning("The %s of %s have no audio.", what, some(lost))
    return events.within(pairs).renamed(pairs, {})
