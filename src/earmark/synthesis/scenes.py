"""Mixing a scene: a background, events over it, a room and a microphone."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from earmark.synthesis import effects
from earmark.synthesis.activity import Span, as_events, loud_spans
from earmark.synthesis.bank import Bank, Clip

FADE_SECONDS = 0.01
STEADY_SECONDS = 3.0  # A clip that is active for this long without a break can be looped.


@dataclass(frozen=True)
class SceneSettings:
    """How scenes vary. A pair is a uniform range, and a `_share` is a probability."""

    seconds: float = 8.0
    events: tuple[int, int] = (1, 5)
    empty_share: float = 0.06
    excerpt_share: float = 0.4
    looped_share: float = 0.1
    event_db: tuple[float, float] = (-10.0, 10.0)  # Each event, relative to the scene's level.
    background_db: tuple[float, float] = (-30.0, -6.0)  # Likewise.
    level_db: tuple[float, float] = (-50.0, -18.0)  # The scene's level, relative to full scale.
    silent_share: float = 0.1  # No background at all.
    noise_share: float = 0.45  # Steady noise; the other scenes get a recorded background.
    speed_octaves: float = 0.25
    equaliser_db: float = 7.0
    room_share: float = 0.35
    microphone_share: float = 0.4


@dataclass(frozen=True)
class Scene:
    samples: np.ndarray
    events: dict[str, list[Span]]
    unknown: tuple[str, ...]  # Labels that the background may hold, at times not known.


def mix_scene(bank: Bank, settings: SceneSettings, rng: Generator) -> Scene:
    """One random scene. The same state of `rng` gives the same scene."""
    rate = bank.sample_rate
    length = round(settings.seconds * rate)
    mix, unknown = _background(bank, length, settings, rng)
    spans: dict[str, list[Span]] = defaultdict(list)
    empty = rng.random() < settings.empty_share
    for _ in range(0 if empty else rng.integers(*settings.events, endpoint=True)):
        label = bank.labels[rng.integers(len(bank.labels))]
        sound = _event(_pick(bank.by_label[label], rng), rate, length, settings, rng)
        loud, level = loud_spans(sound, rate)
        if not loud:
            continue
        # Up to half of the sound may hang over either end, as it does in a detection window.
        start = int(rng.integers(-(len(sound) // 2), length - len(sound) // 2))
        inside = sound[max(0, -start) : length - start]
        gain = effects.amplitude(rng.uniform(*settings.event_db)) / level
        mix[max(0, start) :][: len(inside)] += gain * inside
        spans[label] += [(on + start / rate, off + start / rate) for on, off in loud]

    room = rng.random() < settings.room_share
    microphone = rng.random() < settings.microphone_share
    mix = effects.record(mix, rate, rng, room=room, microphone=microphone)
    mix *= effects.amplitude(rng.uniform(*settings.level_db))
    mix /= max(1.0, np.abs(mix).max())
    events = {label: _within(as_events(s), length / rate) for label, s in spans.items()}
    return Scene(mix, {label: s for label, s in events.items() if s}, unknown)


def _pick(clips: list[Clip], rng: Generator) -> Clip:
    return clips[rng.integers(len(clips))]


def _within(spans: list[Span], seconds: float) -> list[Span]:
    return [(max(on, 0.0), min(off, seconds)) for on, off in spans if off > 0 and on < seconds]


def _varied(samples: np.ndarray, settings: SceneSettings, rng: Generator) -> np.ndarray:
    speed = 2 ** (settings.speed_octaves * rng.triangular(-1, 0, 1))
    return effects.vary(samples, rng, speed, settings.equaliser_db * rng.random())


def _background(
    bank: Bank, length: int, settings: SceneSettings, rng: Generator
) -> tuple[np.ndarray, tuple[str, ...]]:
    kind = rng.random()
    labels: tuple[str, ...] = ()
    if kind < settings.silent_share:
        return np.zeros(length, np.float32), labels
    if kind < settings.silent_share + settings.noise_share or not bank.backgrounds:
        samples = effects.noise(length, bank.sample_rate, rng)
    else:
        clip = _pick(bank.backgrounds, rng)
        start = rng.integers(max(1, len(clip.samples) - length))
        samples = np.resize(_varied(clip.samples[start : start + length], settings, rng), length)
        labels = clip.labels
    gain = effects.amplitude(rng.uniform(*settings.background_db))
    return samples * (gain / max(effects.rms(samples), 1e-9)), labels


def _event(
    clip: Clip, rate: int, scene_length: int, settings: SceneSettings, rng: Generator
) -> np.ndarray:
    """All of a clip, an excerpt, or a loop of it, at a random speed and tone."""
    spans = as_events(loud_spans(clip.samples, rate)[0])
    if not spans:
        return clip.samples
    first, last = np.sort(rng.integers(len(spans), size=2))
    excerpt = rng.random() < settings.excerpt_share
    onset, offset = (spans[first][0], spans[last][1]) if excerpt else (spans[0][0], spans[-1][1])
    steady = len(spans) == 1 and offset - onset >= STEADY_SECONDS
    if excerpt and offset - onset >= STEADY_SECONDS:
        seconds = rng.uniform(1.5, offset - onset)
        onset = rng.uniform(onset, offset - seconds)
        offset = onset + seconds
    elif not steady:  # Keep some of the attack and the decay, which lie below the labelled level.
        onset, offset = max(0, onset - rng.uniform(0, 0.1)), offset + rng.uniform(0, 0.3)
    sound = clip.samples[round(onset * rate) : round(offset * rate)][: 2 * scene_length]
    sound = _varied(sound, settings, rng)
    if steady and rng.random() < settings.looped_share:
        sound = np.resize(sound, 2 * scene_length)
    fade = np.linspace(0, 1, min(round(FADE_SECONDS * rate), len(sound)), dtype=np.float32)
    sound[: len(fade)] *= fade
    sound[len(sound) - len(fade) :] *= fade[::-1]
    return sound
