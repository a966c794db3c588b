"""Text for people: notes on standard error, tables on standard output, and a progress bar."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """A name in a user's file must not be able to drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def note(text: str) -> None:
    print(inert(text), file=sys.stderr)


def notes(texts: Iterable[str]) -> None:
    for text in texts:
        note(f"Note: {text}")


def say(text: str = "") -> None:
    print(inert(text))


def figure(value: float | None, digits: int = 4) -> str:
    return "" if value is None or value != value else f"{value:.{digits}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are text, and the rest figures. Empty columns are dropped."""
    columns = [[inert(cell) for cell in column] for column in zip(header, *rows, strict=True)]
    padded = []
    for index, column in enumerate(columns):
        if any(column[1:]):
            width = max(map(len, column))
            padded.append([c.ljust(width) if index < left else c.rjust(width) for c in column])
    for row in zip(*padded, strict=True):
        print("  ".join(row).rstrip())


def as_json(data: Any) -> None:
    print(json.dumps(data, indent=2, ensure_ascii=False))


@contextmanager
def progress(
    total: Callable[[], float], title: str = "Listening"
) -> Iterator[Callable[[float], None]]:
    """A bar on standard error, if that is a terminal. Call the result with each amount done."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(title, total=total() or None)
        yield lambda amount: bar.advance(task, amount)
