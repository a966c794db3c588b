"""Praat's TextGrid. Its long and short forms hold the same strings and numbers in one order."""

import re

from earmark.errors import EarmarkError, some
from earmark.formats.collector import Collector
from earmark.names import folded

_TOKEN = re.compile(r'"((?:[^"]|"")*+)"|![^\n]*|(?<![^\s=])(-?[\d.][\d.eE+-]*+)(?!\S)')


def read(text: str, into: Collector) -> None:
    """Each labelled interval or point is an event. `label_column` picks one tier."""
    tokens = (
        match[1].replace('""', '"') if match[2] is None else float(match[2])
        for match in _TOKEN.finditer(text)
        if match.lastindex
    )
    _, _, _, end, tier_count = (next(tokens) for _ in range(5))
    into.cover("header", into.name, float(end))
    tiers = []
    for _ in range(int(tier_count)):
        kind, tier, _, _, count = (next(tokens) for _ in range(5))
        tiers.append(folded(str(tier)))
        for index in range(1, int(count) + 1):
            onset = float(next(tokens))
            offset = float(next(tokens)) if kind == "IntervalTier" else onset
            if not isinstance(label := next(tokens), str):
                raise ValueError(f"item {index} of tier {tier!r} has no text")
            if label.strip() and folded(into.label_column or str(tier)) == tiers[-1]:
                place = f"tier {tier!r}, item {index}"
                into.add(place, into.name, onset, offset, label.strip(), {"tier": tier})
    if into.label_column and folded(into.label_column) not in tiers:
        raise EarmarkError(f"{into.source} has no tier {into.label_column!r}, only {some(tiers)}.")
