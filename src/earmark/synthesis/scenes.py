"""Drawing the plan of a random scene: which clips it has, where they go and how they are changed.

A seed must give the same scenes in every release, so the order of the random draws is fixed.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from numpy.random import Generator
from pydantic import Field

from earmark.errors import EarmarkError, some
from earmark.synthesis.bank import Bank, Clip, close_gaps, loud_spans
from earmark.synthesis.mixing import Decibels, Plan, Sound, rms

Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Seconds = Annotated[float, Field(ge=0.01, le=3600)]
STEADY_SECONDS = 3.0  # A clip that is active for this long without a break can be looped.


# An everyday scene: a background, events over it, a room and a microphone.


@dataclass(frozen=True)
class SceneSettings:
    """How scenes vary. A pair is a uniform range, and a `_share` is a probability."""

    seconds: Seconds = 8.0
    events: tuple[int, int] = (1, 5)  # The fewest and the most sounds.
    event_count_weights: tuple[Weight, ...] = ()  # For each count in that range, if not uniform.
    empty_share: Share = 0.06  # Scenes without any event.
    label_weights: dict[str, Weight] = field(default_factory=dict)  # 1 where not given.
    # For the label of a scene's first event, the weights of the labels of its other events.
    co_occurrence: dict[str, dict[str, Weight]] = field(default_factory=dict)
    other_share: Share = 0.0  # Scenes with a clip that is of no label.
    # Scenes with a clip so changed that it stands for an unfamiliar sound: it is of no other
    # label, and whether it is still of its own is unknown.
    warped_share: Share = 0.0
    excerpt_share: Share = 0.4  # Sounds that are only a part of their clip.
    looped_share: Share = 0.1  # Steady sounds that are repeated until the scene ends.
    overhang: float = 0.5  # The part of a sound that may lie beyond either end of the scene.
    event_db: tuple[Decibels, Decibels] = (-10.0, 10.0)  # Of each, over the scene's level.
    background_db: tuple[Decibels, Decibels] = (-30.0, -6.0)  # Likewise.
    level_db: tuple[Decibels, Decibels] = (-50.0, -18.0)  # The scene's, over full scale.
    silent_share: Share = 0.1  # No background at all.
    noise_share: Share = 0.45  # Steady noise; the other scenes get a recorded background.
    speed_octaves: float = 0.25  # The greatest change of speed, which changes the pitch too.
    semitones: tuple[float, float] = (0.0, 0.0)
    stretch: tuple[float, float] = (1.0, 1.0)
    equaliser_db: Annotated[float, Field(ge=0, le=100)] = 7.0  # The greatest boost or cut.
    room_share: Share = 0.35
    microphone_share: Share = 0.4
    phone_share: Share = 0.0  # Scenes with a phone's noise suppression, codec and gain control.

    def __post_init__(self) -> None:
        low, high = self.events
        if not 0 <= low <= high <= 10_000:
            raise ValueError("events must be a range from 0 up to 10,000")
        for key in ("event_db", "background_db", "level_db", "semitones", "stretch"):
            first, second = getattr(self, key)
            if first > second:
                raise ValueError(f"{key} must give its lower end first")
        if len(self.event_count_weights) not in (0, high - low + 1):
            raise ValueError("event_count_weights needs one weight for each count in events")
        if not 0.25 <= min(self.stretch) <= max(self.stretch) <= 4 or not 0 <= self.overhang < 1:
            raise ValueError("stretch must be from 0.25 to 4, and overhang from 0 to under 1")
        if max(map(abs, self.semitones)) > 24 or not 0 <= self.speed_octaves <= 2:
            raise ValueError("pitch and speed can change by two octaves at most")
        for weights in (self.event_count_weights, *map(dict.values, self.co_occurrence.values())):
            if weights and not sum(weights):
                raise ValueError("weights must not all be 0")

    def check(self, bank: Bank) -> None:
        """Refuse weights that do not fit the bank's labels."""
        named = set(self.label_weights).union(self.co_occurrence, *self.co_occurrence.values())
        if absent := sorted(named - set(bank.labels)):
            raise EarmarkError(f"The scenes' settings name {some(absent)}, which the bank lacks.")
        if not any(self.label_weights.get(label, 1) for label in bank.labels):
            raise EarmarkError("label_weights must not all be 0.")


def plan_scene(bank: Bank, settings: SceneSettings, rng: Generator) -> Plan:
    """Draw a scene. The same state of `rng` gives the same plan."""
    length = round(settings.seconds * bank.sample_rate)
    plan = _background(bank, length, settings, rng)
    sounds = [
        replace(_sound(pick(bank.by_label[label], rng), bank, length, settings, rng), label=label)
        for label in _labels(bank, settings, rng)
    ]
    if bank.others and rng.random() < settings.other_share:
        sounds.append(_sound(pick(bank.others, rng), bank, length, settings, rng))
    unknown = plan.unknown
    for sound in sounds:
        unknown += bank.by_name[sound.clip].labels[1 if sound.label else 0 :]
    if rng.random() < settings.warped_share:
        clip = pick(bank.by_label[pick(list(bank.labels), rng)], rng)
        speed = 2 ** float(rng.choice([-1, 1]) * rng.uniform(0.7, 1.5))
        sound = _sound(clip, bank, length, settings, rng, speed)
        sounds.append(replace(sound, backwards=bool(rng.random() < 0.6)))
        unknown += clip.labels
    return replace(
        plan,
        sounds=tuple(sounds),
        room=bool(rng.random() < settings.room_share),
        microphone=bool(rng.random() < settings.microphone_share),
        seed=int(rng.integers(2**31)),
        decibels=rng.uniform(*settings.level_db),
        phone=bool(settings.phone_share and rng.random() < settings.phone_share),
        unknown=unknown,
    )


def pick[Item](items: list[Item], rng: Generator) -> Item:
    return items[rng.integers(len(items))]


def _weighted[Item](weights: dict[Item, float], rng: Generator) -> Item:
    chances = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(chances), p=chances / chances.sum())]


def _labels(bank: Bank, settings: SceneSettings, rng: Generator) -> list[str]:
    counts = range(settings.events[0], settings.events[1] + 1)
    chances = settings.event_count_weights or [1.0] * len(counts)
    count = _weighted(dict(zip(counts, chances, strict=True)), rng)
    if not count or rng.random() < settings.empty_share:
        return []
    weights = {label: settings.label_weights.get(label, 1.0) for label in bank.labels}
    first = _weighted(weights, rng)
    weights = settings.co_occurrence.get(first) or weights
    return [first, *(_weighted(weights, rng) for _ in range(count - 1))]


def _background(bank: Bank, length: int, settings: SceneSettings, rng: Generator) -> Plan:
    kind, decibels = rng.random(), rng.uniform(*settings.background_db)
    if kind < settings.silent_share:
        return Plan(length)
    if kind < settings.silent_share + settings.noise_share or not bank.backgrounds:
        return Plan(length, noise_decibels=decibels)
    clip = pick(bank.backgrounds, rng)
    first = int(rng.integers(max(1, len(clip.samples) - length)))
    sound = Sound(clip.name, first, first + length, decibels=decibels)
    sound = replace(sound, speed=_speed(settings, rng), tone=_tone(settings, rng))
    return Plan(length, sound, unknown=clip.labels)


def _speed(settings: SceneSettings, rng: Generator) -> float:
    return 2 ** (settings.speed_octaves * rng.triangular(-1, 0, 1))


def _tone(settings: SceneSettings, rng: Generator) -> tuple[float, ...]:
    depth = settings.equaliser_db * rng.random()
    return tuple(rng.uniform(-depth, depth, rng.integers(2, 12)).tolist()) if depth else ()


def _sound(
    clip: Clip,
    bank: Bank,
    length: int,
    settings: SceneSettings,
    rng: Generator,
    speed: float | None = None,
) -> Sound:
    """Draw all of a clip, an excerpt or a loop of it, at a random place, speed and tone."""
    rate, spans = bank.sample_rate, bank.activity(clip)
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

    if speed is None:
        speed = _speed(settings, rng)
    stretch = rng.uniform(*settings.stretch)
    longest = length * (1 + 2 * settings.overhang)
    begin = round(onset * rate)
    stop = min(round(offset * rate), len(clip.samples), begin + int(longest * speed / stretch))
    stop = max(stop, begin + 1)
    looped = steady and rng.random() < settings.looped_share
    size = longest if looped else min(longest, (stop - begin) * stretch / speed)
    overhang = size * settings.overhang
    return Sound(
        clip.name,
        begin,
        stop,
        start=int(rng.uniform(-overhang, max(-overhang, length - size + overhang))),
        decibels=rng.uniform(*settings.event_db),
        speed=speed,
        semitones=rng.uniform(*settings.semitones),
        stretch=stretch,
        tone=_tone(settings, rng),
        looped=bool(looped),
    )


# The mixtures of DCASE 2017 task 2: a background as it was recorded, and at most one event.

# A longer pause in a clip parts two events. One label over both would call silence an event, and a
# detector that heard both would be charged a false alarm.
LONGEST_PAUSE = 0.5
# An event is about as loud as its background, which would drown a beginning any further under the
# event's loudest frame. The task is scored by onsets.
ONSET_DB = 12


@dataclass(frozen=True)
class RareSettings:
    """How the mixtures vary."""

    seconds: Seconds = 30.0
    event_share: Share = 0.5  # Of each class's mixtures, exactly.
    # The event-to-background ratios to choose from, measured on the part under the event.
    ebr_db: Annotated[tuple[Decibels, ...], Field(min_length=1)] = (-6.0, 0.0, 6.0)
    gain: Annotated[float, Field(ge=1e-9, le=1e9)] = 0.2  # Of the whole mixture.


def plan_mixture(bank: Bank, label: str | None, settings: RareSettings, rng: Generator) -> Plan:
    """Draw a mixture. Its event is a clip's longest loud stretch, with some of its decay."""
    rate, background = bank.sample_rate, pick(bank.backgrounds, rng)
    length = round(settings.seconds * rate)
    first = int(rng.integers(max(1, len(background.samples) - length + 1)))
    sounds = []
    if label:
        clip = pick(bank.by_label[label], rng)
        loud = loud_spans(clip.samples, rate, ONSET_DB)[0] or bank.activity(clip)
        onset, offset = max(close_gaps(loud, LONGEST_PAUSE), key=lambda span: span[1] - span[0])
        fading = (end for start, end in bank.activity(clip) if start < offset < end)
        offset = min(next(fading, offset), offset + LONGEST_PAUSE)
        begin = round(onset * rate)
        event = clip.samples[begin : round(offset * rate)][:length]
        start = int(rng.integers(max(1, length - len(event))))
        under = background.samples[first : first + length].take(
            start + np.arange(len(event)), mode="wrap"
        )
        decibels = pick(list(settings.ebr_db), rng)
        decibels += 20 * math.log10(max(rms(under), 1e-9) / max(rms(event), 1e-9))
        stop = begin + len(event)
        sounds = [
            Sound(clip.name, begin, stop, label, start, decibels, normalised=False, faded=False)
        ]
    return Plan(
        length,
        Sound(background.name, first, first + length, normalised=False),
        sounds=tuple(sounds),
        decibels=20 * math.log10(settings.gain),
        label_whole=True,
    )
