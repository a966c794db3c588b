"""Running work on the processor's cores. NumPy, Numba and ONNX Runtime all release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

MOST_THREADS = 8  # Beyond this, the one reader is the limit, and each thread costs memory.


def core_count() -> int:
    return os.process_cpu_count() or 1


def in_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Like `map`, on several cores or on so many `threads`, and never far ahead of its reader."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    threads = threads or min(core_count(), MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, chain(first, items), buffersize=threads + 1)
