"""The optimizer, with a rate for each layer."""

import re
from collections import defaultdict

import torch

from earmark.networks.network import Network
from earmark.training.loop_settings import LoopSettings
from earmark.training.muon import Muon

_LAYER = re.compile(r"backbone\.\w+(\.\d+)?")


def make_optimizer(network: Network, settings: LoopSettings) -> torch.optim.Optimizer:
    """Each group has a `scale`, by which to multiply the run's learning rate."""
    layers = {name: m[0] for name, _ in network.named_parameters() if (m := _LAYER.match(name))}
    order = list(dict.fromkeys(layers.values()))
    muon = settings.optimizer == "muon"
    groups = defaultdict(list)
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            depth = len(order) - order.index(layers[name]) if name in layers else 0
            hidden = muon and name in layers and weight.ndim > 1
            groups[settings.layer_decay**depth, hidden].append(weight)
    return (Muon if muon else torch.optim.AdamW)(
        {
            "params": weights,
            "scale": scale,
            "hidden": hidden,
            "weight_decay": settings.weight_decay * (hidden or not muon),
        }
        for (scale, hidden), weights in groups.items()
    )
