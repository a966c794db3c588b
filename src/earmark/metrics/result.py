"""What `evaluate` and `compare` return."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Metric:
    """Over several runs, every figure is their mean. What cannot be computed is NaN."""

    value: float
    low: float | None = None
    high: float | None = None
    corrected: float | None = None  # The jackknife's bias-corrected estimate.
    deviation: float | None = None  # The sample standard deviation over runs.
    cut_short: bool = False  # The estimate was thresholded, so this is a lower bound.
    per_label: dict[str, float] = field(default_factory=dict)
    details: dict[str, float] = field(default_factory=dict)  # Precision, recall and the like.
    label_details: dict[str, dict[str, float]] = field(default_factory=dict)
    # By label, with None for all of them: the PSD-ROC, or recall and precision. Of the first run.
    curves: dict[str | None, tuple[np.ndarray, np.ndarray]] = field(
        default_factory=dict, repr=False
    )


@dataclass(frozen=True)
class Result(Mapping[str, Metric]):
    metrics: dict[str, Metric]
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    groups: dict[str, Result] = field(default_factory=dict)  # By a metadata column's values.

    def __getitem__(self, name: str) -> Metric:
        return self.metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.metrics)

    def __len__(self) -> int:
        return len(self.metrics)

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={m.value:.4f}' for name, m in self.items())})"

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with None in place of NaN."""
        metrics = {
            name: {key: value for key, value in vars(metric).items() if key != "curves"}
            for name, metric in self.items()
        }
        groups = {name: {"metrics": g.to_dict()["metrics"]} for name, g in self.groups.items()}
        data = {"metrics": metrics, "settings": self.settings, "notes": self.notes}
        return _finite(data | ({"groups": groups} if groups else {}))


@dataclass(frozen=True)
class Comparison:
    """Each system's result, and each later system's paired difference from the first."""

    systems: dict[str, Result]
    differences: dict[str, Result]
    settings: dict[str, Any]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        def brief(results: dict[str, Result]) -> dict[str, Any]:
            return {name: {"metrics": r.to_dict()["metrics"]} for name, r in results.items()}

        return {
            "systems": brief(self.systems),
            "differences": brief(self.differences),
            "settings": self.settings,
            "notes": self.notes,
        }


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    return None if isinstance(data, float) and not math.isfinite(data) else data
