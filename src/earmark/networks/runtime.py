"""The PyTorch runtime, for a GPU. It batches the windows that its callers have waiting."""

import threading
from dataclasses import dataclass

import numpy as np
import torch

from earmark.errors import EarmarkError
from earmark.networks.network import Network


def use_exact_convolutions() -> None:
    """The front end is a convolution, and TF32's rounding would drown its quiet bands."""
    torch.backends.cudnn.allow_tf32 = False


@dataclass(eq=False)
class _Call:
    samples: np.ndarray
    logits: np.ndarray | None = None


class TorchRuntime:
    """While one batch runs, other threads decode audio and queue their windows, from any file.

    Half precision is float16 on a GPU and bfloat16 on the CPU. The front end stays in float32.
    """

    def __init__(
        self, network: Network, device: str = "cpu", half: bool = False, batch: int | None = None
    ) -> None:
        try:
            self._device = torch.device(device)
            self._network = network.to(self._device).eval()
        except (RuntimeError, AssertionError) as error:
            raise EarmarkError(f"The device {device!r} cannot be used: {error}") from None
        use_exact_convolutions()
        self._half = half
        self._batch = batch or (2 if self._device.type == "cpu" else 32)
        self.concurrency = 2 * self._batch
        self._waiting: list[_Call] = []
        self._running = threading.Lock()

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        call = _Call(samples)
        self._waiting.append(call)
        with self._running:
            if call.logits is None:  # Otherwise an earlier caller took it along.
                alike = [
                    c
                    for c in self._waiting[:]
                    if c is not call and c.samples.shape == samples.shape
                ]
                try:
                    self._run([call, *alike[: self._batch - 1]])
                finally:
                    self._waiting.remove(call)
        assert call.logits is not None
        return call.logits

    def _run(self, calls: list[_Call]) -> None:
        samples = torch.from_numpy(np.concatenate([call.samples for call in calls]))
        with torch.inference_mode(), torch.autocast(self._device.type, enabled=self._half):
            logits = self._network(samples.to(self._device))[0].float().cpu().numpy()
        for call, own in zip(calls, np.split(logits, len(calls)), strict=True):
            call.logits = own
        for call in calls[1:]:
            self._waiting.remove(call)
