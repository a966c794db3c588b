"""The PyTorch runtime, for a GPU or for a network that is still being trained."""

import numpy as np
import torch

from earmark.errors import EarmarkError
from earmark.networks.network import Network


class TorchRuntime:
    def __init__(self, network: Network, device: str = "cpu") -> None:
        try:
            self._device = torch.device(device)
            self._network = network.to(self._device).eval()
        except (RuntimeError, AssertionError) as error:
            raise EarmarkError(f"The device {device!r} cannot be used: {error}") from None

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        with torch.inference_mode():
            return self._network(torch.tensor(samples, device=self._device))[0].cpu().numpy()
