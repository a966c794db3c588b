"""Event boxes from change points: cSEBBs (Ebbers, Germain, Wichern and Le Roux, 2024).

The change at time t is the mean score over the next L/2 less the mean over the last L/2. A
candidate runs from a maximum of the change to the next minimum, so it is a stretch in which the
change does not rise. The change's slope is s(t + L/2) - 2 s(t) + s(t - L/2), which needs no
running sum and so does not depend on where a block ends.
"""

import numpy as np

from earmark.decoding.pieces import NO_PIECES, Pieces, changes, continued, runs
from earmark.errors import EarmarkError

_FLAT = 1e-13  # A slope this small is rounding error between tied scores.
_RATIO_FLOOR = 0.001


class Candidates:
    """Cuts each lane into candidates and the gaps between them."""

    def __init__(self, length: int) -> None:
        self._half = max(1, length // 2)
        self._edges = np.zeros(0, np.int64)
        self._values: np.ndarray | None = None
        self._done = 0

    def push(self, edges: np.ndarray, values: np.ndarray, final: bool) -> Pieces:
        values = _probabilities(values)
        if self._values is None:
            self._done = edges[0]
        else:
            edges = np.concatenate([self._edges, edges[1:]])
            values = np.concatenate([self._values, values], axis=1)
        half, start = self._half, self._done
        end = self._done = max(start, edges[-1] - (0 if final else half))
        keep = max(0, int(np.searchsorted(edges, end - half, "right")) - 1)
        self._edges, self._values = edges[keep:], values[:, keep:]

        points = np.unique(np.concatenate([edges - half, edges, edges + half]).clip(start, end))
        padded = np.pad(values, ((0, 0), (1, 1)))  # Scores are zero outside the recording.
        before, now, after = (
            padded.take(np.searchsorted(edges, points[:-1] + shift, "right"), axis=1)
            for shift in (-half, 0, half)
        )
        before += after
        before -= now
        before -= now
        return runs(points, now, before <= _FLAT)


def _probabilities(values: np.ndarray) -> np.ndarray:
    if values.size and (values.min() < 0 or values.max() > 1):
        values = np.where(values == -np.inf, 0, values)
        if values.min() < 0 or values.max() > 1:
            raise EarmarkError(
                f"Event boxes need probabilities, but the scores span {values.min():g} to "
                f"{values.max():g}. If they are logits, apply a sigmoid first."
            )
    return values


def bridged(pieces: Pieces, absolute: float, relative: float, final: bool = True) -> Pieces:
    """Join candidates across each gap that is shallow beside the peaks on both of its sides.

    Unless `final`, the last candidate of a lane may yet rise, so its gap is left undecided.
    """
    if len(pieces.lane) < 3:
        return pieces
    peak, dip = np.maximum(pieces.extreme[:-2], pieces.extreme[2:]), np.abs(pieces.extreme[1:-1])
    bridge = np.zeros(len(pieces.lane), bool)
    bridge[1:-1] = (
        ~pieces.on[1:-1]
        & (pieces.lane[:-2] == pieces.lane[2:])
        & (peak - dip < absolute)
        & ((peak + _RATIO_FLOOR) / (dip + _RATIO_FLOOR) < relative)
    )
    if not final:
        bridge &= ~pieces.among_last(2)
    begins = changes(pieces.lane, pieces.on | bridge)
    # The next gap is judged against the box's last candidate, not against all of it.
    return pieces.joined(begins, extreme_of_last=True)


class BoxDecoder:
    """Gives the boxes whose confidence is over their lane's threshold."""

    def __init__(self, length: int, absolute: float, relative: float, over: np.ndarray) -> None:
        self._candidates = Candidates(length)
        self._limits = absolute, relative
        self._over = over
        self._undecided = NO_PIECES

    def push(self, edges: np.ndarray, values: np.ndarray, final: bool) -> Pieces:
        """The boxes that nothing later can change."""
        pieces = continued(self._undecided, self._candidates.push(edges, values, final))
        pieces = bridged(pieces, *self._limits, final)
        undecided = pieces.among_last(3) & (not final)
        self._undecided = pieces.take(undecided)
        return pieces.take(pieces.on & ~undecided & (pieces.confidence > self._over[pieces.lane]))

    def state(self) -> tuple[Pieces, np.ndarray, np.ndarray]:
        """As `FrameDecoder.state`. A box is not known until it is whole, so none is open."""
        first = self._undecided.take(changes(self._undecided.lane))
        return NO_PIECES, first.lane, first.onset
