"""Several models as one, by the mean of their logits."""

from collections.abc import Sequence

import numpy as np

from earmark.detection.model import Model
from earmark.errors import EarmarkError, some


class _Mean:
    def __init__(self, members: Sequence[Model], labels: Sequence[str]) -> None:
        self._members = [(m.runtime, [m.labels.index(label) for label in labels]) for m in members]
        self.concurrency = getattr(members[0].runtime, "concurrency", None)

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        logits = [runtime(samples).take(columns, axis=2) for runtime, columns in self._members]
        frames = min(own.shape[1] for own in logits)
        return np.mean([own[:, :frames] for own in logits], axis=0)


def ensemble(models: Sequence[Model]) -> Model:
    """It has the windows and the decoder of the first model, or of the first of fixed length."""
    if not models:
        raise EarmarkError("The list of models is empty.")
    if len(models) == 1:
        return models[0]
    fixed = [model for model in models if not model.manifest.variable_length]
    lead = (fixed or models)[0]
    if odd := {label for model in models for label in set(model.labels) ^ set(lead.labels)}:
        raise EarmarkError(
            f"An ensemble's models need the same labels. Only some have {some(sorted(odd))}."
        )
    timings = {
        (m.manifest.sample_rate, m.manifest.frame_samples, m.manifest.first_frame_offset)
        for m in models
    }
    if len(timings) > 1 or len({model.profile.window for model in fixed}) > 1:
        raise EarmarkError("An ensemble's models need the same sample rate, frames and window.")
    joined = Model(lead.manifest, _Mean(models, lead.labels), lead.decoder)
    joined.profile = lead.profile
    return joined
