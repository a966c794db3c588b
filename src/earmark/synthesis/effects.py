"""Random changes of speed, tone and room, and steady noise. All work on the spectrum."""

import numpy as np
from numpy.random import Generator

# Lengths that the FFT is quick at. They are dense enough to serve as speed ratios too.
_SMOOTH = np.unique(
    np.prod(np.meshgrid(*(p ** np.arange(n) for p, n in [(2, 24), (3, 6), (5, 4), (7, 2)])), axis=0)
)
_SMOOTH = _SMOOTH[_SMOOTH % 8 == 0]


def _fast_length(at_least: float) -> int:
    return int(_SMOOTH[np.searchsorted(_SMOOTH, at_least)])


def rms(samples: np.ndarray) -> float:
    return float(np.sqrt(np.einsum("i,i", samples, samples) / len(samples)))


def amplitude(decibels: float) -> float:
    return float(10 ** (decibels / 20))


def _curve(decibels: np.ndarray, bins: int) -> np.ndarray:
    """Gains for `bins` FFT bins, from levels evenly spaced over the top seven octaves."""
    octaves = np.log2(np.linspace(2**-8, 1, 1024))
    coarse = 10 ** (np.interp(octaves, np.linspace(-7, 0, len(decibels)), decibels) / 20)
    return np.repeat(coarse.astype(np.float32), np.diff(np.arange(1025) * bins // 1024))


def _random_tone(rng: Generator, bins: int, depth_db: float) -> np.ndarray:
    return _curve(rng.uniform(-depth_db, depth_db, rng.integers(2, 12)), bins)


def vary(samples: np.ndarray, rng: Generator, speed: float, depth_db: float) -> np.ndarray:
    """The sound about `speed` times as fast and as high, through a random equaliser."""
    size = _fast_length(len(samples))
    new_size = _fast_length(size / speed)
    spectrum = np.fft.rfft(samples, size)
    spectrum *= _random_tone(rng, len(spectrum), depth_db)
    return np.fft.irfft(spectrum, new_size)[: max(1, len(samples) * new_size // size)]


def record(
    samples: np.ndarray, sample_rate: int, rng: Generator, *, room: bool, microphone: bool
) -> np.ndarray:
    """The sound as heard in a random room, through a random microphone."""
    if not (room or microphone):
        return samples
    response = _room_response(sample_rate, rng) if room else np.ones(1, np.float32)
    size = _fast_length(len(samples) + len(response))
    spectrum = np.fft.rfft(samples, size)
    if room:
        spectrum *= np.fft.rfft(response, size)
    if microphone:
        spectrum *= _microphone_response(len(spectrum), rng)
    return np.fft.irfft(spectrum, size)[: len(samples)]


def _room_response(sample_rate: int, rng: Generator) -> np.ndarray:
    """A direct path, then noise that dies away, the treble sooner than the bass."""
    length = round(rng.uniform(0.15, 0.9) * sample_rate)  # The time to fall by 60 dB.
    decay = np.exp(np.linspace(0, -6.9, length, dtype=np.float32))
    white = rng.standard_normal(length, dtype=np.float32)
    dull = np.convolve(white, np.full(4, 0.5, np.float32), "same")
    tail = (dull + white * np.sqrt(decay)) * decay
    tail[: round(rng.uniform(0.002, 0.015) * sample_rate)] = 0
    tail *= amplitude(rng.uniform(-15, 4)) / np.linalg.norm(tail)
    tail[0] = 1
    return tail


def _microphone_response(bins: int, rng: Generator) -> np.ndarray:
    """An uneven response with little bass, and at times without the top of the band."""
    frequency = np.linspace(1e-4, 1, bins, dtype=np.float32)  # Of the Nyquist frequency.
    response = _random_tone(rng, bins, 5) / (1 + (2 ** rng.uniform(-8, -4.7) / frequency) ** 2)
    if rng.random() < 0.2:
        response[frequency > rng.uniform(0.42, 1)] = 0
    return response


def noise(length: int, sample_rate: int, rng: Generator) -> np.ndarray:
    """Steady noise between white and brown, at times with mains hum."""
    size = _fast_length(length)
    bins = size // 2 + 1
    spectrum = (rng.random(2 * bins, dtype=np.float32) - 0.5).view(np.complex64)
    slope = np.linspace(0, -7 * rng.uniform(-1, 7), 10)
    spectrum *= _curve(slope + rng.normal(0, rng.uniform(0, 4), 10), bins)
    if rng.random() < 0.2:
        harmonics = np.arange(1, rng.integers(2, 12))
        at = (harmonics * rng.choice([50, 60]) * size // sample_rate) % bins
        spectrum[at] *= rng.uniform(0, 150, len(at)) / harmonics
    return np.fft.irfft(spectrum, size)[:length]
