"""The front end: samples to log-mel frames. It is exported with the network."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class MelSettings:
    window: int = 512  # Samples.
    hop: int = 160
    bands: int = 64
    low_hz: float = 40.0
    high_hz: float = 7800.0
    floor: float = 1e-10  # Power, where a sine at full scale has 1.
    mean: float = -15.0  # Of the natural logarithm, for scaling.
    deviation: float = 4.0


class LogMel(nn.Module):
    """(batch, samples) to (batch, frames, bands). Frame i is centred on the i-th hop.

    The Fourier transform is a matrix product, which every runtime and device is quick at.
    """

    fourier: Tensor
    filters: Tensor

    def __init__(self, settings: MelSettings, sample_rate: int) -> None:
        super().__init__()
        self.settings = settings
        filters = _mel_filters(settings, sample_rate)
        used = np.flatnonzero(filters.any(axis=1))
        taper = np.hanning(settings.window + 1)[:-1]
        waves = np.fft.rfft(np.diag(taper * 2 / taper.sum()))[:, used]
        waves -= waves.mean(axis=0)  # Each frame loses its mean, so a constant offset is silence.
        fourier = np.concatenate([waves.real, waves.imag], axis=1).T[:, None]
        self.register_buffer("fourier", torch.tensor(fourier).float().contiguous(), False)
        self.register_buffer("filters", torch.tensor(filters[used].T).float().contiguous(), False)

    def forward(self, samples: Tensor) -> Tensor:
        margin = self.settings.window - self.settings.hop
        padding = (margin // 2, margin - margin // 2)
        padded = nn.functional.pad(samples[:, None], padding, mode="replicate")
        parts = nn.functional.conv1d(padded, self.fourier, stride=self.settings.hop)
        squares = parts * parts
        bins = self.filters.shape[1]
        mel = self.filters @ (squares[:, :bins] + squares[:, bins:])
        level = torch.log(mel + self.settings.floor).transpose(1, 2)
        return (level - self.settings.mean) / self.settings.deviation


def _mel_filters(settings: MelSettings, sample_rate: int) -> np.ndarray:
    """Triangles on the HTK mel scale, as (bins, bands)."""
    corners = np.geomspace(700 + settings.low_hz, 700 + settings.high_hz, settings.bands + 2) - 700
    hertz = np.fft.rfftfreq(settings.window, 1 / sample_rate)
    triangles = [np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(settings.bands)]
    return np.stack(triangles, axis=1)
