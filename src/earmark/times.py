"""Time is seconds in every public type, and whole microseconds wherever it is compared."""

import numpy as np
from numpy.typing import ArrayLike

SECOND = 1_000_000
HOUR = 3600 * SECOND
LONGEST_SECONDS = 1e8  # Over three years. Microseconds up to here are exact in a float.


def microseconds(seconds: ArrayLike) -> np.ndarray:
    """The nearest whole microseconds."""
    return np.rint(np.asarray(seconds, np.float64) * SECOND).astype(np.int64)


def format_seconds(seconds: float) -> str:
    """Three decimals, or up to six where they are needed. No time at all is empty."""
    if seconds != seconds:
        return ""
    text = f"{seconds:.6f}"
    return text[:-3] + text[-3:].rstrip("0")
