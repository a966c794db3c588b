"""How a long job tells its caller how far it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

type Advance = Callable[[float], None]
# It is given a way to find the total, which it calls only if it shows anything.
type Progress = Callable[[Callable[[], float]], AbstractContextManager[Advance]]


def unshown(total: Callable[[], float]) -> AbstractContextManager[Advance]:
    return nullcontext(lambda amount: None)
