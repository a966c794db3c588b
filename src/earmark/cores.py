"""Running work on the processor's cores. NumPy, Numba and ONNX Runtime all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

MOST_THREADS = 8  # Beyond this, the one reader is the limit, and each thread costs memory.

A = TypeVar("A")
B = TypeVar("B")


def in_threads(
    work: Callable[[A], B], items: Iterable[A], threads: int | None = None
) -> Iterator[B]:
    """Like `map`, on several cores or on so many `threads`, and never far ahead of its reader."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = threads or min(cores or 1, MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[B]] = deque()
        for item in chain(first, items):
            running.append(pool.submit(work, item))
            if len(running) > threads + 1:
                yield running.popleft().result()
        yield from (future.result() for future in running)
