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

    def __post_init__(self) -> None:
        if self.window % 4 or self.hop % 2 or not 0 < self.hop <= self.window:
            raise ValueError("the window must be a multiple of 4, and the hop even and no longer")


class LogMel(nn.Module):
    """(batch, samples) to (batch, frames, bands). Frame i is centred on the i-th hop.

    The Fourier transform is a matrix product, which every runtime and device is quick at. One step
    of the FFT halves it: from the transforms E and O of the even and the odd samples, E + O is the
    lower half of the spectrum, and E - O is the upper half, mirrored.
    """

    fourier: Tensor
    lower: Tensor
    upper: Tensor

    def __init__(self, settings: MelSettings, sample_rate: int) -> None:
        super().__init__()
        self.settings = settings
        half = settings.window // 4 + 1
        taper = np.hanning(settings.window + 1)[:-1]
        waves = np.fft.rfft(np.diag(taper * 2 / taper.sum()))[:, :half]
        waves = np.hstack([waves.real, waves.imag])
        filters = _mel_filters(settings, sample_rate)
        filters[:2] = 0  # A constant offset falls into these two bins, and should be silence.
        filters[half - 1] /= 2  # The middle bin is in both halves.
        for name, array in {
            "fourier": np.hstack([waves[0::2], waves[1::2]]).T[:, None],
            "lower": np.tile(filters[:half].T, 2),
            "upper": np.tile(filters[::-1][:half].T, 2),
        }.items():
            self.register_buffer(name, torch.tensor(array).float().contiguous(), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        margin = (self.settings.window - self.settings.hop) // 2
        padded = nn.functional.pad(samples[:, None], (margin, margin), mode="replicate")
        even, odd = (
            nn.functional.conv1d(padded[..., i::2], waves, stride=self.settings.hop // 2)
            for i, waves in enumerate(self.fourier.chunk(2))
        )
        lower, upper = even + odd, even - odd
        mel = self.lower @ (lower * lower) + self.upper @ (upper * upper)
        level = torch.log(mel + self.settings.floor).transpose(1, 2)
        return (level - self.settings.mean) / self.settings.deviation


def _mel_filters(settings: MelSettings, sample_rate: int) -> np.ndarray:
    """Triangles on the HTK mel scale, as (bins, bands)."""
    corners = np.geomspace(700 + settings.low_hz, 700 + settings.high_hz, settings.bands + 2) - 700
    hertz = np.fft.rfftfreq(settings.window, 1 / sample_rate)
    triangles = [np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(settings.bands)]
    return np.stack(triangles, axis=1)
