"""`evaluate` and `compare`: from users' inputs to results."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from earmark.errors import EarmarkError
from earmark.metrics.job import Job
from earmark.metrics.result import Comparison, Result


def evaluate(reference: Any, estimate: Any, **options: Any) -> Result:
    """Score an estimate, or a list of runs of one system, against a reference.

    The reference is Events, a data frame, or a label file or folder. An estimate is one of those,
    `{recording: Scores}`, a folder of score files, or operating points. The options are those of
    `earmark evaluate`: `durations`, `metrics`, `protocol`, `interval`, `by`, `collar` and so on.
    """
    job = Job(reference, [estimate], **options)
    return job.result(0)


def compare(
    reference: Any, estimates: Mapping[str, Any] | Sequence[Any], **options: Any
) -> Comparison:
    """Score systems on the same resamples, and give each one's difference from the first.

    `estimates` maps names to what `evaluate` takes, or is a list of those.
    """
    if not isinstance(estimates, Mapping):
        named = all(isinstance(e, str | os.PathLike) for e in estimates)
        named = named and len(set(estimates)) == len(estimates)
        estimates = {str(e) if named else f"system {i}": e for i, e in enumerate(estimates, 1)}
    if len(estimates) < 2:
        raise EarmarkError("Give at least two estimates to compare.")
    options["interval"] = options.get("interval") or "bootstrap"
    job = Job(reference, list(estimates.values()), **options)
    systems = {name: job.result(index) for index, name in enumerate(estimates)}
    differences = {name: job.result(i, less=0) for i, name in enumerate(estimates) if i}
    return Comparison(systems, differences, job.settings, job.notes)
