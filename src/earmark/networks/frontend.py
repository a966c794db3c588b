"""The front end, which turns samples into log-mel frames.

It is exported with the network, so training and detection cannot disagree. Its settings can
reproduce the front end of each published model.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

MOST_PHASES = 16  # With more, the transform across them would cost more than they save.
_LONG_PHASE = 400  # From so many samples on, training is quicker with an FFT than with the matrix.
LONGEST_FFT = 2**14  # The matrix for a longer one would take gigabytes to make.
_WINDOW_FUNCTIONS = {
    "hann": lambda n: np.hanning(n + 1)[:-1],
    "hamming": lambda n: np.hamming(n + 1)[:-1],
    "symmetric hann": np.hanning,
    "symmetric hamming": np.hamming,
    "povey": lambda n: np.hanning(n) ** 0.85,
}


@dataclass(frozen=True)
class MelSettings:
    """The defaults are the built-in model's. Levels are natural logarithms."""

    window: int = 512  # Samples.
    hop: int = 160
    fft: int | None = None  # The window's length, unless given.
    # The window function.
    taper: Literal["hann", "hamming", "symmetric hann", "symmetric hamming", "povey"] = "hann"
    # "hop" centres frame i on the i-th hop. "centred" centres it on the hop's first sample, with
    # the signal mirrored. "kaldi" pads nothing, and takes each frame's mean away.
    framing: Literal["hop", "centred", "kaldi"] = "hop"
    preemphasis: float = 0.0
    gain: float = 1 / 128  # With a Hann window, a sine at full scale has a power of 1.
    magnitude: bool = False  # Instead of power.
    bands: int = 64
    scale: Literal["htk", "kaldi", "slaney"] = "htk"
    low_hz: float = 40.0
    high_hz: float = 7800.0
    knee_hz: float = 700.0  # Where the HTK and Kaldi scales turn from linear to logarithmic.
    first_bin: int = 2  # A constant offset falls into the two bins before, and should be silence.
    added: float = 1e-10  # To each band, before the logarithm.
    floor: float = 0.0  # Or instead, the least that a band can be.
    ceiling: float | None = None  # The highest level.
    span: float | None = None  # Levels further than this under the clip's highest are raised.
    mean: float = -15.0
    deviation: float = 4.0
    min_max: bool = False  # Then stretch each clip to span -1 to 1.

    def __post_init__(self) -> None:
        size = self.fft or self.window
        if size % 4 or self.window % 2 or self.hop % 2 or not 0 < self.hop <= self.window <= size:
            raise ValueError("hop <= window <= fft must all be even, and fft a multiple of 4")
        if size > LONGEST_FFT or not 0 < self.bands <= LONGEST_FFT:
            raise ValueError(f"window, fft and bands must be from 1 to {LONGEST_FFT}")
        if not 0 <= self.low_hz < self.high_hz or min(self.gain, self.knee_hz, self.deviation) <= 0:
            raise ValueError("gain, knee_hz and deviation must be over 0, and high_hz over low_hz")
        if min(self.added, self.floor) < 0:
            raise ValueError("added and floor must not be negative")


class LogMel(nn.Module):
    """Maps (batch, samples) to (batch, frames, bands), always in float32.

    The Fourier transform is two matrix products, which every runtime and device is quick at. As in
    one step of the FFT, the samples are dealt into a few phases. A convolution transforms each
    phase for the lowest bins, and a small transform across the phases gives all the others.
    """

    fourier: Tensor
    across: Tensor
    filters: Tensor

    def __init__(self, settings: MelSettings, sample_rate: int) -> None:
        super().__init__()
        self.settings = settings
        size = settings.fft or settings.window
        self.phases = phases = math.gcd(MOST_PHASES, settings.window, settings.hop, size)
        lowest = np.arange(size // phases // 2 + 1)

        window = settings.gain * _WINDOW_FUNCTIONS[settings.taper](settings.window)
        waves = window * np.exp(-2j * np.pi / size * np.outer(lowest, np.arange(settings.window)))
        # Rows go by phase, then by real and imaginary part, and then by bin.
        parts = np.vstack([waves.real, waves.imag])
        fourier = np.vstack([parts[:, phase::phases] for phase in range(phases)])[:, None]
        turns = np.kron(np.fft.fft(np.eye(phases)), [1, 1j])
        across = np.stack([turns.real, turns.imag])

        bins = np.add.outer(np.arange(0, size, size // phases), lowest).ravel()
        bins = np.minimum(bins, size - bins)  # The upper half of the spectrum mirrors the lower.
        filters = _mel_filters(settings, np.fft.rfftfreq(size, 1 / sample_rate))
        filters[: settings.first_bin] = 0
        filters = filters[bins].T / np.bincount(bins)[bins]  # A few bins come twice.
        for name, array in (("fourier", fourier), ("across", across), ("filters", filters)):
            self.register_buffer(name, torch.tensor(array).float().contiguous(), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        return self.level(self.energies(samples))

    def energies(self, samples: Tensor) -> Tensor:
        """Compute the mel bands before the logarithm."""
        with torch.autocast(samples.device.type, enabled=False):
            by_phase = self._transformed_phases(samples.unsqueeze(1))
            rows = by_phase.reshape(samples.shape[0], 2 * self.phases, -1)
            real, imaginary = self.across[0] @ rows, self.across[1] @ rows
            power = real * real + imaginary * imaginary
            spectrum = power.sqrt() if self.settings.magnitude else power
            by_bin = spectrum.reshape(samples.shape[0], self.filters.shape[1], -1)
            return (self.filters @ by_bin).transpose(1, 2)

    def _transformed_phases(self, samples: Tensor) -> Tensor:
        settings, phases, pad = self.settings, self.phases, nn.functional.pad
        x = samples
        if settings.preemphasis:
            if settings.framing == "kaldi":
                x = pad(x, (1, 0))
            x = x[..., 1:] - settings.preemphasis * x[..., :-1]
        if settings.framing == "hop":
            x = pad(x, [(settings.window - settings.hop) // 2] * 2, mode="replicate")
        elif settings.framing == "centred":
            x = pad(x, [settings.window // 2] * 2, mode="reflect")
        dealt = x[..., : x.shape[2] // phases * phases].reshape(x.shape[0], -1, phases)
        transformed = self._transform(dealt.transpose(1, 2))
        if settings.framing == "kaldi":
            mean = nn.functional.avg_pool1d(samples, settings.window, settings.hop)
            return transformed - mean * (1 - settings.preemphasis) * self.fourier.sum(dim=2)
        return transformed

    def _transform(self, dealt: Tensor) -> Tensor:
        fourier, phases, hop = self.fourier, self.phases, self.settings.hop // self.phases
        is_short = fourier.shape[2] < _LONG_PHASE
        if is_short or not self.training or torch.compiler.is_compiling():
            return nn.functional.conv1d(dealt, fourier, stride=hop, groups=phases)
        # A phase's first row is its window. Later samples come with a turn of each bin's angle.
        size = self.settings.fft or self.settings.window
        windows = fourier.view(phases, -1, fourier.shape[2])[:, :1]
        spectrum = torch.fft.rfft(dealt.unfold(2, fourier.shape[2], hop) * windows, size // phases)
        phase, bins = (torch.arange(n, device=dealt.device) for n in (phases, spectrum.shape[3]))
        spectrum = spectrum * torch.exp(-2j * torch.pi / size * phase.outer(bins))[:, None]
        return torch.cat([spectrum.real, spectrum.imag], dim=3).transpose(2, 3).flatten(1, 2)

    def level(self, mel: Tensor) -> Tensor:
        """Take the logarithm of the bands, and normalise it."""
        settings = self.settings
        level = torch.log(mel.clamp(min=settings.floor) if settings.floor else mel + settings.added)
        if settings.span is not None:
            level = torch.maximum(level, level.amax((1, 2), keepdim=True) - settings.span)
        if settings.ceiling is not None:
            level = level.clamp(max=settings.ceiling)
        level = (level - settings.mean) / settings.deviation
        if settings.min_max:
            level = level - level.amin((1, 2), keepdim=True)
            level = 2 * level / (level.amax((1, 2), keepdim=True) + 1e-8) - 1
        return level


def _mel_filters(settings: MelSettings, hertz: np.ndarray) -> np.ndarray:
    """Make triangles as (bins, bands). Kaldi's are straight in mels, and the others in hertz."""

    def mels(hertz: np.ndarray) -> np.ndarray:
        if settings.scale != "slaney":
            return np.log1p(hertz / settings.knee_hz)
        linear = np.minimum(hertz, 1000) * 0.015
        return linear + np.log(np.maximum(hertz, 1000) / 1000) * 27 / np.log(6.4)

    low, high = mels(np.array([settings.low_hz, settings.high_hz]))
    corners = np.linspace(low, high, settings.bands + 2)
    if settings.scale == "kaldi":
        hertz = mels(hertz)
    elif settings.scale == "htk":
        corners = settings.knee_hz * np.expm1(corners)
    else:
        corners = np.minimum(corners, 15) / 0.015 * 6.4 ** (np.maximum(corners - 15, 0) / 27)
    triangles = [np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(settings.bands)]
    areas = (corners[2:] - corners[:-2]) / 2 if settings.scale == "slaney" else 1
    return np.stack(triangles, axis=1) / areas
