"""A whole training run: from folders of audio to a model folder."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from earmark import __version__
from earmark.detection.manifest import MANIFEST
from earmark.errors import EarmarkError, some
from earmark.files import new_folder
from earmark.metrics.catalogue import metric_names
from earmark.networks.folder import save_network
from earmark.networks.network import Network
from earmark.synthesis.bank import Bank
from earmark.synthesis.reading import read_bank
from earmark.training.loop import fit
from earmark.training.recipe import Recipe
from earmark.training.sources import SceneSource
from earmark.training.validation import tune_decoders

log = logging.getLogger("earmark")


def run(recipe: Recipe, data: Path, output: Path, seed: int, steps: int | None) -> None:
    if steps is not None:
        recipe = recipe.changed(loop=replace(recipe.loop, steps=steps))
    if min(recipe.loop.steps, recipe.loop.batch) < 1 or seed < 0:
        raise EarmarkError("Steps and batch must be at least 1, and the seed at least 0.")
    metric_names(recipe.validation.metric)

    with (
        new_folder(output) as draft,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
    ):
        log.info("Decoding the bank.")
        backgrounds = data / recipe.data.backgrounds if recipe.data.backgrounds else None
        read_bank(data / recipe.data.bank, backgrounds, recipe.network.sample_rate).save(
            Path(cache)
        )
        bank = Bank.load(Path(cache))
        training, held_out = bank.split(recipe.data.held_out_share)
        if lone := sorted(set(bank.labels) - set(training.labels)):
            raise EarmarkError(
                f"{some(lone)} need clips from more sources: one is held out for validation."
            )

        log.info(
            "Training on %d clips, with %d held out.", len(training.events), len(held_out.events)
        )
        torch.manual_seed(seed)
        network = Network(recipe.network, len(bank.labels))
        count = recipe.loop.steps * recipe.loop.batch
        source = SceneSource(training, recipe.scenes, recipe.network.frame_samples, count, seed)
        fit(network, source, recipe.loop)
        finish(network, recipe, held_out, draft, seed)


def finish(network: Network, recipe: Recipe, held_out: Bank, folder: Path, seed: int) -> None:
    """Export the network, tune its decoders, and record how it was made."""
    log.info("Exporting, and tuning the decoders on held-out sources.")
    profiles = {"offline": recipe.offline, "live": recipe.live}
    manifest = save_network(network, folder, labels=held_out.labels, **profiles)
    figures = tune_decoders(folder, manifest, held_out, recipe.validation, seed)
    provenance = {
        "earmark": __version__,
        "seed": seed,
        "recipe": recipe.model_dump(mode="json", exclude={"network", *profiles}),
        "validation": figures,
    }
    manifest.changed(provenance=provenance).save(folder / MANIFEST)
