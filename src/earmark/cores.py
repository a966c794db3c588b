"""Running work on the processor's cores. NumPy, Numba and ONNX Runtime all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

MOST_THREADS = 8  # Beyond this, the one reader is the limit, and each thread costs memory.

A = TypeVar("A")
B = TypeVar("B")


def core_count() -> int:
    has_mask = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1


def in_threads(
    work: Callable[[A], B], items: Iterable[A], threads: int | None = None
) -> Iterator[B]:
    """Like `map`, on several cores or on so many `threads`, and never far ahead of its reader."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    threads = threads or min(core_count(), MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        for _, future in submitted(pool, work, chain(first, items), threads + 1):
            yield future.result()


def submitted(
    executor: Executor, work: Callable[[A], B], items: Iterable[A], ahead: int
) -> Iterator[tuple[A, Future[B]]]:
    """Each item with its future, in order, while so many later ones are under way."""
    running: deque[tuple[A, Future[B]]] = deque()
    try:
        for item in items:
            running.append((item, executor.submit(work, item)))
            if len(running) > ahead:
                yield running.popleft()
        while running:
            yield running.popleft()
    finally:
        for _, future in running:
            future.cancel()
