"""Audacity's label track. `event_table` reads it."""

import math
import re
from typing import TextIO

import numpy as np

from earmark.events import Events


def write(events: Events, file: TextIO) -> None:
    low, high = (
        events.extra.get(key, np.full(len(events), np.nan)) for key in ("low_hz", "high_hz")
    )
    for event, bottom, top in zip(events, low, high, strict=True):
        label = re.sub(r"[\t\r\n]", " ", event.label)  # The format has no way to quote them.
        file.write(f"{event.onset:.6f}\t{event.offset:.6f}\t{label}\n")
        if not math.isnan(top):
            file.write(f"\\\t{np.nan_to_num(bottom):.6f}\t{top:.6f}\n")
