"""Inner loops are compiled by Numba the first time, and loaded from its cache after that."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import numba
from numba.core import event


def compiled[F: Callable[..., Any]](function: F) -> F:
    return cast(F, numba.njit(cache=True, nogil=True)(function))


@cache
def _announce() -> None:
    logging.getLogger("earmark").info(
        "Compiling. That takes some seconds, the first time that a metric is used."
    )


class _Announcer(event.Listener):
    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"].py_func.__module__.startswith("earmark"):
            _announce()

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
