"""One engine for every metric. `docs/metrics.md` has the definitions.

`inputs` lines an estimate up with the reference. Over all thresholds, the detections of one class
in one clip form a tree (`trees`). Each of the `criteria` turns the trees into changes of its hits
and false alarms. Every figure (`curves`) is a weighted sum of those changes, so groups of clips and
`resampling` need no second pass over the scores. `protocols` names the metrics, `evaluation` runs
the whole job, and `plots` draws the results.

This file has what they all share: the way in which their inner loops are run. Loading Numba takes
half a second, so Python itself runs the loops until they have taken about as long as that.
"""

import inspect
import logging
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

_LOOPS: list[Callable[..., Any]] = []
_compiled: dict[Callable[..., Any], _Compiled] = {}
_loading = threading.Lock()
_python_steps_left: float = 300_000  # A step is about a microsecond of Python.


def loop[F: Callable[..., Any]](function: F) -> F:
    """Mark a function that Numba may compile, either by itself or as part of another."""
    _LOOPS.append(function)
    return function


def quickest[F: Callable[..., Any]](function: F, steps: float) -> F:
    """A `loop` that will take at most so many steps, either as it is or compiled."""
    global _python_steps_left
    _python_steps_left -= steps
    if _python_steps_left > 0:
        return function
    with _loading:
        if function not in _compiled:
            _compiled[function] = _Compiled(function)
    return cast(F, _compiled[function])


def compile_every_loop() -> None:
    """From now on, however few its steps. This is for a caller who will have much to score."""
    global _python_steps_left
    _python_steps_left = 0


class _Compiled:
    """A compiled function that does without its cache if that is damaged or cannot be written.

    Numba runs whatever its cache holds, and a damaged file can crash the process. So a checksum is
    kept beside each function's files, and files that do not match it are deleted.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        import numba

        for helper in _LOOPS:
            _register(helper)
        self._name = function.__name__
        # Without a check for division by zero, loops that divide become vector operations.
        jit = partial(numba.njit, function, nogil=True, error_model="numpy")
        self._uncached: Any = jit()
        self._run: Any = self._uncached
        is_ready = False
        with suppress(RuntimeError, OSError):  # There may be no folder that can be written.
            cached: Any = jit(cache=True)
            self._checksum_file = Path(cached.stats.cache_path, f"{self._name}.crc")
            # Numba also compiles again after an upgrade, or a change to the source.
            self._origin = f"{numba.__version__} {Path(inspect.getfile(function)).stat().st_mtime}"
            if self._checksum_file.exists():
                is_ready = self._checksum_file.read_bytes() == self._checksum()
            if not is_ready:
                for file in self._cache_files():
                    file.unlink(missing_ok=True)
            self._run = cached
        if not is_ready:
            _announce()

    def __call__(self, *arguments: Any) -> Any:
        run, known = self._run, len(self._run.signatures)
        try:
            result = run(*arguments)
        except OSError:  # From the cache, as on a full disk. The loop has not begun.
            self._run = self._uncached
            return self._run(*arguments)
        if run is not self._uncached and len(run.signatures) > known and run.stats.cache_misses:
            with suppress(OSError):
                self._checksum_file.write_bytes(self._checksum())
        return result

    def _cache_files(self) -> list[Path]:
        return sorted(self._checksum_file.parent.glob(f"*.{self._name}-*.nb[ic]"))

    def _checksum(self) -> bytes:
        content = b"".join(file.read_bytes() for file in self._cache_files())
        return f"{self._origin} {zlib.crc32(content)}".encode()


@cache
def _register(helper: Callable[..., Any]) -> None:
    from numba.extending import register_jitable

    register_jitable(helper)


@cache
def _announce() -> None:
    logging.getLogger("earmark").info(
        "Compiling. That takes some seconds, the first time that a metric is used."
    )
