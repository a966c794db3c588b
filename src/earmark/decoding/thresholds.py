"""Setting each class's threshold: for the best F1, or for a rate of false alarms."""

from collections.abc import Sequence

import numpy as np

from earmark.metrics.figures import f1_of
from earmark.metrics.resampling import class_mean
from earmark.metrics.tally import Sweep

OWN_SHARES = (0.0, 0.5, 1.0)


def within_rate(sweeps: Sequence[Sweep], weights: np.ndarray, allowed: float) -> np.ndarray:
    """The lowest thresholds down to which no class has more than `allowed` false alarms."""
    found = []
    for sweep in sweeps:
        thresholds, _, false_alarms = sweep.curve(weights)
        found.append(thresholds[np.argmax(np.append(false_alarms > allowed + 1e-9, True)) - 1])
    return np.array(found)


def best_for_f1(
    sweeps: Sequence[Sweep], weights: np.ndarray, positives: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each class's own best threshold, and the best one for all classes to share."""
    present = weights @ positives
    own, useful = np.full(len(sweeps), np.nan), []
    for column, sweep in enumerate(sweeps):
        thresholds, hits, false_alarms = sweep.curve(weights)
        if hits.any():
            own[column] = thresholds[f1_of(hits, false_alarms, present[column]).argmax()]
            useful.append(thresholds[1:][np.diff(hits) > 0])
    if not useful:
        return np.full(len(sweeps), 0.5), 0.5
    tried = np.quantile(np.concatenate(useful), np.linspace(1, 0, 400), method="nearest")
    f1 = [f1_of(*s.counts_at(weights, tried), n) for s, n in zip(sweeps, present, strict=True)]
    shared = float(tried[class_mean(np.transpose(f1)).argmax()])
    return np.where(np.isnan(own), shared, own), shared


def blend(own: np.ndarray, shared: float, own_share: float) -> np.ndarray:
    return own * own_share + shared * (1 - own_share)


def best_own_share(
    sweeps: Sequence[Sweep], weights: np.ndarray, folds: Sequence[np.ndarray], positives: np.ndarray
) -> float:
    """How far to trust the classes' own thresholds, going by F1 on held-out folds.

    Each of `folds` marks the recordings to fit on, among those that `weights` marks.
    """
    if len(folds) < 2:
        return 0.5
    counts = np.zeros((2, len(OWN_SHARES), len(sweeps)))
    for fitted in folds:
        own, shared = best_for_f1(sweeps, weights * fitted, positives)
        tried = np.array([blend(own, shared, share) for share in OWN_SHARES])
        for column, sweep in enumerate(sweeps):
            counts[:, :, column] += sweep.counts_at(weights * (1 - fitted), tried[:, column])
    return OWN_SHARES[class_mean(f1_of(counts[0], counts[1], weights @ positives)).argmax()]
