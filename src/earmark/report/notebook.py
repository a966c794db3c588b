"""Events and Scores as a notebook shows them."""

from html import escape

import numpy as np

from earmark.events import Events
from earmark.formats.event_table import format_value
from earmark.scores import Scores

MOST_EVENTS = 20
MOST_LABELS = 8
WIDTH, HEIGHT = 400, 24


def _table(title: str, header: list[str], rows: list[list[str]]) -> str:
    """The cells of `rows` are HTML."""
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return (
        f"<p>{escape(title)}</p><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


def events_html(events: Events) -> str:
    columns = events.select(slice(MOST_EVENTS), {}).columns
    rows = [
        [escape(format_value(round(v, 3) if isinstance(v, float) else v)) for v in row]
        for row in zip(*(column.tolist() for column in columns.values()), strict=True)
    ]
    title = f"{len(events)} event(s) in {len(events.durations)} recording(s)"
    return _table(
        title + f": the first {MOST_EVENTS}" * (len(events) > MOST_EVENTS), [*columns], rows
    )


def scores_html(scores: Scores) -> str:
    """The strongest labels, each with its course over time."""
    rows = []
    if len(scores):
        starts = np.unique(np.linspace(0, len(scores) - 1, WIDTH).astype(int))
        peaks = np.maximum.reduceat(scores.values, starts)
        for column in np.argsort(-peaks.max(axis=0))[:MOST_LABELS]:
            x = WIDTH * scores.edges[starts] / scores.duration
            y = HEIGHT * (1 - peaks[:, column].clip(0, 1))
            points = " ".join(f"{a:.0f},{b:.1f}" for a, b in zip(x, y, strict=True))
            line = f'<polyline points="{points}" fill="none" stroke="steelblue"/>'
            picture = f'<svg width="{WIDTH}" height="{HEIGHT}" overflow="visible">{line}</svg>'
            rows.append([escape(scores.labels[column]), f"{peaks[:, column].max():.2f}", picture])
    return _table(repr(scores), ["label", "highest", "over time"], rows)
