"""From spans in seconds to frames."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Framing:
    """The shape of a run's examples."""

    labels: tuple[str, ...]
    sample_rate: int
    frame_samples: int
    crop_samples: int
    rule: str = "centre"

    @property
    def frame(self) -> float:
        return self.frame_samples / self.sample_rate

    def blank(self) -> np.ndarray:
        return np.zeros((self.crop_samples // self.frame_samples, len(self.labels)), np.float32)

    def frames(self, onset: float, offset: float) -> slice:
        """Those whose centre lies in the span, and at least one; or all that it touches."""
        on, off = round(onset / self.frame, 6), round(offset / self.frame, 6)
        first, stop = (on // 1, -(-off // 1))
        if self.rule == "centre":
            first, stop = -((0.5 - on) // 1), -((0.5 - off) // 1)
        if stop <= first:
            first = (on + off) // 2
            stop = first + 1
        return slice(max(0, int(first)), max(0, int(stop)))

    def mark(
        self, array: np.ndarray, onset: float, offset: float, label: str, value: float = 1.0
    ) -> None:
        """Where marks overlap, the greatest holds."""
        cells = array[self.frames(onset, offset), self.labels.index(label)]
        np.maximum(cells, value, out=cells)
