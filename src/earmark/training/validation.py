"""Tuning a new model's decoders on scenes from held-out sources, through the detection path."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from earmark.decoding.decoder import Decoder
from earmark.decoding.tuning import tune
from earmark.detection.manifest import GRAPH, Manifest, ProfileName, decoder_file
from earmark.detection.model import Model
from earmark.detection.runtime import OnnxRuntime
from earmark.events import Events
from earmark.scores import Scores
from earmark.synthesis.bank import Bank
from earmark.synthesis.scenes import mix_scene
from earmark.training.recipe import ValidationSettings

PARTS = 3
_GRIDS: dict[ProfileName, str] = {"offline": "wide", "live": "live"}


def tune_decoders(
    folder: Path, manifest: Manifest, held_out: Bank, settings: ValidationSettings, seed: int
) -> dict[str, Any]:
    """Write a decoder for each profile into `folder`, and return their figures."""
    runtime = OnnxRuntime(folder / GRAPH)
    figures: dict[str, Any] = {}
    for profile, grid in _GRIDS.items():
        model = Model(manifest, runtime, Decoder(), profile)
        truth, scores, part = score_scenes(model, held_out, settings, seed)
        groups = {"filename": list(part), "part": list(part.values())}
        tuning = tune(
            truth,
            scores,
            metric=settings.metric,
            grid=grid,
            sharing=settings.sharing,
            metadata=groups,
            group="part",
        )
        tuning.decoder.save(folder / decoder_file(profile))
        figures[profile] = {"metric": tuning.metric, "sharing": tuning.sharing, **tuning.figures}
    return figures


def score_scenes(
    model: Model, bank: Bank, settings: ValidationSettings, seed: int
) -> tuple[Events, dict[str, Scores], dict[str, int]]:
    """The labels and scores of scenes, and the part of the bank that each was mixed from.

    Scenes reuse clips, so cross-validation is only honest across parts that share no source.
    """
    sources = dict.fromkeys(clip.source for clips in bank.by_label.values() for clip in clips)
    count = min(PARTS, len(sources))
    part_of = {source: index % count for index, source in enumerate(sources)}
    banks = [
        replace(bank, events=[c for c in bank.events if part_of[c.source] == p])
        for p in range(count)
    ]
    rows, scores, parts = [], {}, {}
    for index in range(settings.count):
        name, rng = f"scene {index}", np.random.default_rng([seed, index, 1])
        parts[name] = index % count
        scene = mix_scene(banks[parts[name]], settings.scenes, rng)
        scores[name] = model.score(scene.samples, bank.sample_rate)
        # Nobody knows when the background holds its likely labels, so those are not scored.
        doubtful = set(scene.unknown) & set(model.labels)
        for label in sorted(set(scene.events) - doubtful):
            rows += [(name, *span, label) for span in scene.events[label]]
        scores[name].values[:, [model.labels.index(label) for label in doubtful]] = 0
    durations = {name: own.duration for name, own in scores.items()}
    return Events.from_rows(rows, durations), scores, parts
