"""From a plan to samples and labels."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from earmark.synthesis import effects
from earmark.synthesis.activity import Span, as_events, loud_spans
from earmark.synthesis.bank import Bank
from earmark.synthesis.plans import Plan, Sound

FADE_SECONDS = 0.01


@dataclass(frozen=True)
class Scene:
    samples: np.ndarray
    events: dict[str, list[Span]]
    unknown: tuple[str, ...]
    stems: list[np.ndarray]  # If asked for: the background, then each sound. They sum to the mix.


def render(plan: Plan, bank: Bank, *, stems: bool = False) -> Scene:
    rate, length = bank.sample_rate, plan.length
    tracks = np.zeros((1 + (1 + len(plan.sounds)) * stems, length), np.float32)  # The mix is first.
    tracks[:2] = _background(plan, bank)
    spans: dict[str, list[Span]] = defaultdict(list)
    for index, sound in enumerate(plan.sounds, 2):
        samples = _foreground(sound, bank, length)
        loud, level = loud_spans(samples, rate)
        if not loud:
            continue
        inside = samples[max(0, -sound.start) : length - sound.start]
        gain = effects.amplitude(sound.decibels) / (level if sound.normalised else 1)
        for track in (0, index)[: 1 + stems]:
            tracks[track, max(0, sound.start) :][: len(inside)] += gain * inside
        if sound.label:
            own = [(0.0, len(samples) / rate)] if plan.label_whole else loud
            spans[sound.label] += [(a + sound.start / rate, b + sound.start / rate) for a, b in own]

    rng = np.random.default_rng([plan.seed, 1])
    tracks = effects.record(tracks, rate, rng, room=plan.room, microphone=plan.microphone)
    tracks *= effects.amplitude(plan.decibels)
    tracks /= max(1.0, np.abs(tracks).max())
    events = {
        label: _within(own if plan.label_whole else as_events(own), length / rate)
        for label, own in spans.items()
    }
    events = {label: own for label, own in events.items() if own}
    return Scene(tracks[0], events, plan.unknown, list(tracks[1:]))


def _within(spans: list[Span], seconds: float) -> list[Span]:
    return [(max(on, 0.0), min(off, seconds)) for on, off in spans if off > 0 and on < seconds]


def _changed(sound: Sound, bank: Bank) -> np.ndarray:
    samples = bank.by_name[sound.clip].samples[sound.first : sound.stop]
    pitch = 2 ** (sound.semitones / 12)
    samples = effects.stretched(samples, sound.stretch * pitch, bank.sample_rate)
    samples = samples[::-1] if sound.backwards else samples
    return effects.varied(samples, sound.speed * pitch, sound.tone)


def _background(plan: Plan, bank: Bank) -> np.ndarray | float:
    if sound := plan.background:
        samples, decibels = np.resize(_changed(sound, bank), plan.length), sound.decibels
        if not sound.normalised:
            return samples * effects.amplitude(decibels)
    elif plan.noise_decibels is not None:
        rng = np.random.default_rng(plan.seed)
        samples, decibels = effects.noise(plan.length, bank.sample_rate, rng), plan.noise_decibels
    else:
        return 0.0
    return samples * (effects.amplitude(decibels) / max(effects.rms(samples), 1e-9))


def _foreground(sound: Sound, bank: Bank, scene_length: int) -> np.ndarray:
    samples = _changed(sound, bank)
    if sound.looped:
        samples = np.resize(samples, scene_length - sound.start)
    if sound.faded:
        size = min(round(FADE_SECONDS * bank.sample_rate), len(samples) // 4)
        fade = np.linspace(0, 1, size, dtype=np.float32)
        samples[:size] *= fade
        samples[len(samples) - size :] *= fade[::-1]
    return samples
