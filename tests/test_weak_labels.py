"""Times for labels that have none."""

from pathlib import Path

import numpy as np
import pytest
from helpers import RATE, bursts, lines, write, write_audio

import earmark
from earmark import Events
from earmark.detection.published import BUILTIN
from earmark.networks.export import load_network
from earmark.training.discover import find_sources
from earmark.training.locating import with_times
from earmark.training.recipe import Recipe

# "b" nearly always follows "a", so only the clips that are cut between them tell the two apart.
SYLLABLES = {"a": 900, "b": 1700, "c": 2900, "d": 4500}
PHRASES = ["ab", "ab", "ccc", "d", "dd"]


def song(seed, seconds=1.0):
    """Syllables of 80 ms in quick phrases, and their rows."""
    rng, rows, time = np.random.default_rng(seed), [], -0.3
    while time < seconds:
        for label in rng.choice(PHRASES):
            if 0 <= time <= seconds - 0.08:
                rows.append((round(time, 3), round(time + 0.08, 3), str(label)))
            time += rng.uniform(0.12, 0.15)
        time += rng.uniform(0, 0.3)
    sound = 0.003 * rng.standard_normal(round(seconds * RATE)).astype(np.float32)
    for onset, offset, label in rows:
        sound += 0.2 * bursts(
            seconds, [(onset, offset)], hertz=SYLLABLES[label] * rng.normal(1, 0.01)
        )
    return sound, rows


def tagged(clips):
    """Write the clips with only their tags into `data`, and return their true events."""
    table = [("filename", "event_labels")]
    for name, (sound, rows) in clips.items():
        write_audio(f"data/{name}", sound)
        table.append((name, ",".join(sorted({label for *_, label in rows}))))
    write("data/tags.tsv", lines(table))
    rows = [(name, *row) for name, (_, own) in clips.items() for row in own]
    return Events.from_rows(rows, dict.fromkeys(clips))


def located(share=0.0, minutes=10):
    (source,) = find_sources(Recipe(), Path("data"))
    return with_times(source, load_network(BUILTIN), share, minutes)


def iou_f1(truth, found):
    return earmark.evaluate(truth, found, metrics="iou_f1")["iou_f1"].value


def test_dense_syllables_are_learnt_from_tags_with_no_settings(cli):
    tagged({f"{seed}.wav": song(seed) for seed in range(120)})
    status, out, err = cli("train", "data", "-o", "model", "--steps", 50, "--set", "crop=1")
    assert status == 0 and "were located" in err and "frames of 20 ms" in err
    assert "tagging_f1" in out and "event_f1" not in out  # Located times are no reference.
    sound, rows = song(999, 20)
    truth = Events.from_rows([("audio", *row) for row in rows])
    assert iou_f1(truth, earmark.detect(sound, RATE, model="model")) > 0.85


def test_a_long_sound_keeps_its_short_pauses(cli):
    clips = {}
    for seed in range(40):
        rng = np.random.default_rng(seed)
        sound, rows = 0.003 * rng.standard_normal(5 * RATE).astype(np.float32), []
        for label in rng.permutation(list(SYLLABLES))[:2].tolist():
            at = rng.uniform(0.1, 0.6) + 2.5 * len(rows)
            parts = [(at, at + 0.8), (at + 0.87, at + 1.7)]
            sound += 0.1 * bursts(5, parts, hertz=SYLLABLES[label])
            rows.append((at, at + 1.7, label))
        clips[f"{seed}.wav"] = sound, rows
    truth = tagged(clips)
    (source,) = located()
    assert earmark.evaluate(truth, source.events, metrics="event_f1")["event_f1"].value > 0.9


def test_a_label_that_every_clip_has_gets_the_loud_parts(cli):
    clips = {f"{seed}.wav": song(seed) for seed in range(30)}
    same = {
        name: (sound, [(a, b, "bird") for a, b, _ in rows]) for name, (sound, rows) in clips.items()
    }
    truth = tagged(same)
    assert iou_f1(truth, located()[0].events) > 0.9


def test_held_out_clips_have_no_say_in_the_times(cli):
    clips = {f"{seed}.wav": song(seed) for seed in range(40)}
    tagged(clips)
    kept, held = located(0.25)
    assert len(held.files) == 10 and not held.files.keys() & kept.files.keys()
    assert held.is_weak and held.settings.share == 0
    for name in held.files:
        write_audio(f"data/{name}", np.zeros(RATE))
    assert list(located(0.25)[0].events) == list(kept.events)


def test_silent_and_tiny_clips_are_located_too(cli):
    odd = {"silent.wav": np.zeros(RATE), "tiny.wav": np.full(20, 0.1)}
    clips = {f"{seed}.wav": song(seed) for seed in range(20)}
    tagged(clips | {name: (sound, [(0, 0, "a")]) for name, sound in odd.items()})
    (source,) = located()
    assert source.files.keys() >= odd.keys() and not source.is_weak


def test_a_few_clips_stay_weak_and_a_broken_one_is_named(cli):
    tagged({f"{seed}.wav": song(seed) for seed in range(12)})
    assert located()[0].is_weak
    tagged({f"{seed}.wav": song(seed) for seed in range(24)})
    write("data/3.wav", "not audio")
    with pytest.raises(earmark.EarmarkError, match=r"cannot be read.*3\.wav"):
        earmark.train("data", "model", steps=1)
