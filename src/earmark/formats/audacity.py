"""Audacity's label track. `event_table` reads its rows."""

import io
import math
import re
from typing import TextIO

import numpy as np

from earmark.events import Events
from earmark.formats.text import Row

# An onset, an offset and a label. Or a backslash, and the band of the label above.
_LINE = re.compile(r"(-?\d+[.,]\d{6}|\\)\t-?\d+[.,]\d{6}(\t[^\t]*)?")


def split_rows(text: str) -> list[Row]:
    """The rows of a file as Audacity saves it, with six decimals. Any other text gives none.

    Audacity quotes nothing, so a quotation mark or a comma is part of its label.
    """
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if _LINE.fullmatch(line.rstrip()):
            rows.append((number, [cell.strip() for cell in line.split("\t")]))
        elif line.strip():
            return []
    return rows


def write(events: Events, file: TextIO) -> None:
    low, high = (
        events.extra.get(key, np.full(len(events), np.nan)) for key in ("low_hz", "high_hz")
    )
    for event, bottom, top in zip(events, low, high, strict=True):
        label = re.sub(r"[\t\r\n]", " ", event.label)  # The format has no way to quote them.
        file.write(f"{event.onset:.6f}\t{event.offset:.6f}\t{label}\n")
        if not math.isnan(top):
            file.write(f"\\\t{np.nan_to_num(bottom):.6f}\t{top:.6f}\n")
