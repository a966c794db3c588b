"""Training from Python. The TOML files beside this one are published systems, as recipes.

This file imports without PyTorch, so that a plain install is told about the train extra.
"""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from earmark.detection.model import Model
from earmark.detection.published import load_model, need_train_extra
from earmark.errors import EarmarkError
from earmark.files import PathLike
from earmark.settings import TrainSettings, with_settings

if TYPE_CHECKING:
    from earmark.recipes.experiments import Outcome


@with_settings
def train(data: PathLike, output: PathLike, settings: TrainSettings) -> Model:
    """Train a model on the folder `data`, save it in the new folder `output`, and return it.

    `data` holds recordings with their label files, or a subfolder of clips for each class. If a run
    was stopped, the same call goes on with it. The figures on the held-out audio are in the model's
    `manifest.provenance["validation"]`. Of a recipe's several models, this returns the first.
    """
    return load_model(train_all(data, output, **settings.given()).models[0])


@with_settings
def train_all(data: PathLike, output: PathLike, settings: TrainSettings) -> Outcome:
    """Like `train`, for a recipe that makes several models or has a test set.

    The result has the folders of all its `models`, and the `results` of the recipe's test.
    """
    began = time.time()
    need_train_extra("Training")
    from torch.nn import Module

    from earmark.recipes.experiments import load_recipe, run_experiment

    start = settings.start_from
    module = start if isinstance(start, Module) else None
    if isinstance(start, Module):
        start = f"module {type(start).__name__}"
    elif not isinstance(start, str | os.PathLike | None):
        raise EarmarkError("start_from must be a name, a folder or a torch.nn.Module.")
    keys = {
        "start_from": os.fspath(start) if start else None,
        "minutes": settings.minutes,
        "loop.steps": settings.steps,
        "loop.device": settings.device,
        "experiment.runs": settings.runs,
        "data.partial_labels": True if settings.partial_labels else None,
        "data.reviewed": str(settings.reviewed.absolute()) if settings.reviewed else None,
        "data.label_column": settings.label_column,
    }
    changes = dict(settings.settings or {})
    changes |= {key: value for key, value in keys.items() if value is not None}
    recipe = load_recipe(settings.recipe, settings.variants or (), changes)
    about_labels = settings.partial_labels or settings.reviewed or settings.label_column
    if recipe.get("sources") and about_labels:
        raise EarmarkError(
            "This recipe names its sources. Set partial_labels, reviewed or label_column in each."
        )
    return run_experiment(recipe, Path(data), Path(output), settings.seed, began, module)
