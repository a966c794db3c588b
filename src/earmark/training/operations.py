"""A network's multiply-accumulate operations by THOP, as DCASE asks for them."""

import copy
import warnings

import torch
from torch import Tensor, nn

from earmark.networks.network import Network


class _AfterFeatures(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = copy.deepcopy(network, {id(network.frozen): None})

    def forward(self, mel: Tensor, frozen: Tensor | None) -> Tensor:
        logits, embeddings = self.network.from_mel(mel, frozen)
        has_attention = self.network.attention is not None
        return self.network.clip_probabilities(logits, embeddings) if has_attention else logits


@torch.no_grad()
def operations(network: Network, window: float) -> dict[str, int]:
    """For 10 s, without the front end and any frozen backbone. THOP counts only layers it knows."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="thop")  # About its own use of distutils.
        import thop
        from thop.vision.basic_hooks import count_convNd

    seconds = 10 if network.settings.variable_length else window
    samples = torch.zeros(1, round(seconds * network.settings.sample_rate))
    inputs = network.front_end(samples), network.frozen(samples) if network.frozen else None
    part = _AfterFeatures(network)
    # It would not know a subclass.
    convs = {type(m): count_convNd for m in part.modules() if isinstance(m, nn.Conv2d)}
    macs, _ = thop.profile(part, inputs, custom_ops=convs, verbose=False)
    return {
        "macs_thop": round(macs * 10 / seconds),
        "parameters": sum(weight.numel() for weight in network.parameters()),
        "parameters_without_frozen": sum(weight.numel() for weight in part.parameters()),
    }
