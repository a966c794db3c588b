"""The network that a run begins with, and the settings that suit it.

It is new, from a model folder, or brought by the user.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earmark.detection.model import MANIFEST, Manifest
from earmark.detection.published import model_folder
from earmark.errors import EarmarkError
from earmark.names import match_labels
from earmark.networks.export import FrozenGraph, load_network, network_settings
from earmark.networks.hugging_face import is_encoder, load_encoder
from earmark.networks.network import FrozenSettings, Network, NetworkSettings
from earmark.networks.own import OwnNetwork
from earmark.networks.pretrained import BeatsSettings
from earmark.settings import overlaid
from earmark.training.discover import SourceManifest, fit_to_data
from earmark.training.recipe import OWN_MODULE, Recipe

type Start = Path | OwnNetwork | None

log = logging.getLogger("earmark")

MOST_SAMPLES = 2**30  # In a batch.
MOST_PARAMETERS = 2 * 10**9
HEADS = ("head.", "attention.")  # Their weights have a row for each label.


def find_model(name: str, data: Path) -> Path:
    """A model's folder by its name, its path, or its path within the data folder."""
    is_inside = not Path(name).exists() and (data / name / MANIFEST).is_file()
    return data / name if is_inside else model_folder(name)


def own_network(name: str, data: Path, module: torch.nn.Module | None) -> OwnNetwork | None:
    """The network that the user brought, or None if the run starts from any other."""
    if module is not None:
        return OwnNetwork.of(module)
    if name in ("builtin", "none"):
        return None
    for place in (name, str(data / name)):
        if is_encoder(place):
            return OwnNetwork.of(load_encoder(place))
    folder = find_model(name, data)
    is_graph = Manifest.load(folder / MANIFEST).front_end is None
    return OwnNetwork.of(FrozenGraph(folder)) if is_graph else None


def settings_for_folder(
    settings: Mapping[str, Any], folder: Path, sources: Sequence[SourceManifest], gpu: bool
) -> dict[str, Any]:
    """A recipe's settings, over those that suit the model in a folder and the data."""
    manifest = Manifest.load(folder / MANIFEST)
    network = network_settings(manifest)
    if "network" in settings:
        defaults = manifest.model_dump(include={"offline", "live"}) | {"network": asdict(network)}
    else:
        given = Recipe.parse(settings, "The recipe")
        defaults = fit_to_data(given, network, manifest.offline.window, sources, gpu)
    return overlaid(defaults, settings)


def settings_for_own(
    settings: Mapping[str, Any],
    own: OwnNetwork,
    sources: Sequence[SourceManifest],
    gpu: bool,
    *,
    is_module: bool,
) -> dict[str, Any]:
    """The same for a user's network, which takes the place of any that the recipe describes."""
    if isinstance(own.module, FrozenGraph):
        log.info("The starting model is only a graph, which stays frozen under a new head.")
        settings = overlaid(settings, {"loop": {"frozen": ["backbone"]}})
    given = Recipe.parse(settings, "The recipe")
    network = replace(own.settings, attention=given.network.attention)
    defaults = fit_to_data(given, network, own.window, sources, gpu)
    if "network" in settings:
        kept = {key: value for key, value in settings.items() if key != "frozen_from"}
        return kept | {key: defaults[key] for key in ("network", "crop", "offline", "live")}
    if is_module and "backbone" not in given.loop.frozen:
        defaults["loop"] |= OWN_MODULE
    return overlaid(defaults, settings)


def initial_network(
    recipe: Recipe, labels: tuple[str, ...], start: Start, data: Path, crop: int
) -> Network:
    """The recipe's network, with the starting model's weights wherever they fit."""
    if crop * recipe.loop.batch > MOST_SAMPLES:
        raise EarmarkError("A batch would hold over a billion samples. Lower crop or loop.batch.")
    settings, fused = recipe.network, None
    if isinstance(start, OwnNetwork):
        seconds = [crop / settings.sample_rate, recipe.offline.window, recipe.live.window]
        if not np.allclose(seconds, start.window, rtol=0, atol=0.5 / settings.sample_rate):
            raise EarmarkError(
                f"The crop and the windows must be the network's own {start.window:g} s. To change "
                "that, give your module the attribute `window`."
            )
        return start.build(settings, labels).train()
    if recipe.frozen_from:
        fused = load_network(find_model(recipe.frozen_from, data))
        assert fused.settings.front_end
        architecture = fused.settings.architecture
        if isinstance(architecture, BeatsSettings):  # The CRNN pools the tokens itself.
            architecture = replace(architecture, frames=None)
        frozen = FrozenSettings(fused.settings.front_end, architecture)
        try:
            settings = replace(settings, frozen=frozen)
        except ValueError as error:
            raise EarmarkError(f"frozen_from: {error}.") from None
    elif settings.frozen and not start:
        raise EarmarkError("The network fuses a frozen backbone. Name its model in frozen_from.")
    if not settings.front_end:
        raise EarmarkError("A network of your own is given as start_from, and not described.")
    if crop < max(2 * settings.frame_samples, settings.front_end.window):
        raise EarmarkError("The crop must be at least two frames long.")
    lengths = {crop}
    if not settings.variable_length:
        lengths |= {round(p.window * settings.sample_rate) for p in (recipe.offline, recipe.live)}
    network = _checked_network(settings, len(labels), lengths)
    if network.head and not settings.variable_length:
        # As the published systems start. From a head that says "absent", a GRU saturates.
        network.head.reset_parameters()
    if start:
        _copy_weights(start, network, labels)
    if fused and network.frozen:
        network.frozen[1].load_state_dict(fused.backbone.state_dict())
    return network


@torch.no_grad()
def _checked_network(settings: NetworkSettings, label_count: int, lengths: set[int]) -> Network:
    """A new network, tried on audio of these lengths so that a mistake shows before training."""
    try:
        with torch.device("meta"):  # Shapes, without memory.
            backbone = settings.architecture.build(settings.bands)
        if sum(weight.numel() for weight in backbone.parameters()) > MOST_PARAMETERS:
            raise ValueError("it would have over two billion parameters")
        network = Network(settings, label_count).eval()
        for length in lengths:
            network(torch.zeros(1, length))
    except Exception as error:  # Sizes that do not fit together fail in every way.
        raise EarmarkError(
            f"The recipe's network, crop and windows do not fit together: {error!s:.200}"
        ) from None
    return network.train()


@torch.no_grad()
def _copy_weights(start: Path, network: Network, labels: tuple[str, ...]) -> None:
    """Copy each tensor that has the same shape, and the heads' rows for the labels in common."""
    theirs, ours = load_network(start).state_dict(), network.state_dict()
    their_labels = Manifest.load(start / MANIFEST).labels
    pairs, copied = match_labels(labels, their_labels), 0
    for name in ours.keys() & theirs.keys():
        if name.startswith(HEADS):
            if ours[name].shape[1:] == theirs[name].shape[1:]:
                for label, their_label in pairs.items():
                    ours[name][labels.index(label)] = theirs[name][their_labels.index(their_label)]
        elif ours[name].shape == theirs[name].shape:
            ours[name].copy_(theirs[name])
            copied += 1
    wanted = sum(not name.startswith(HEADS) for name in ours)
    if 2 * copied < wanted:
        raise EarmarkError("The starting model has another architecture than the recipe's network.")
    if copied < wanted:
        log.info("%d tensors are not in the starting model.", wanted - copied)
