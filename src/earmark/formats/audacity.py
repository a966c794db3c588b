"""Audacity's label track. `event_table` reads its rows."""

import math
import re
from typing import TextIO

import numpy as np

from earmark.events import Events

# An onset, an offset and a label. Or a backslash, and the band of the label above.
_LINE = re.compile(r"(-?\d+[.,]\d{6}|\\)\t-?\d+[.,]\d{6}(\t[^\t]*)?")


def recognises(text: str) -> bool:
    """Whether every line is as Audacity saves it, with six decimals."""
    lines = (line[0].rstrip() for line in re.finditer(r"[^\r\n]+", text))
    return all(_LINE.fullmatch(line) for line in lines if line)


def write(events: Events, file: TextIO) -> None:
    low, high = (
        events.extra.get(key, np.full(len(events), np.nan)) for key in ("low_hz", "high_hz")
    )
    for event, bottom, top in zip(events, low, high, strict=True):
        label = re.sub(r"[\t\r\n]", " ", event.label)  # The format has no way to quote them.
        file.write(f"{event.onset:.6f}\t{event.offset:.6f}\t{label}\n")
        if not math.isnan(top):
            file.write(f"\\\t{np.nan_to_num(bottom):.6f}\t{top:.6f}\n")
