"""What `train` spends on starting and finishing, and what it learns in five minutes.

    EARLIER_PYTHON=... python benchmarks/training.py [overhead] [noisy] [clean]

The baseline is release 0.3.0. The noisy song is the finch's with an echo, under recordings of
birds, insects and rain that are 0 to 14 dB louder. The test's are not those that were trained on.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import DATA, EARLIER, EARMARK, run
from scipy.signal import fftconvolve
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import earmark
from earmark.audio import read_audio
from earmark.audio.wav import write_wav

FINCH, RATE = (DATA / "audio/finch").resolve(), 32000
NOISES = ("more/wildlife", "bank/chirping_birds", "bank/rain", "bank/crickets")
RELEASES = {"now": EARMARK, "0.3.0": EARLIER}


def trained(command, data, minutes):
    """The steps of a run, and the seconds of its minutes in which it took none."""
    shutil.rmtree("model", ignore_errors=True)
    run(*command, "train", data, "-o", "model", "--minutes", minutes)
    logged = EventAccumulator("model/training/logs").Reload().Scalars("learning_rate")
    first, last = logged[0], logged[-1]
    stepping = (last.wall_time - first.wall_time) * last.step / (last.step - first.step)
    return last.step, 60 * minutes - stepping


def overhead():
    for title in ("the first time", "again"):  # The first run also traces the network's graph.
        ours, theirs = (trained(command, FINCH / "train", 1)[1] for command in RELEASES.values())
        print(f"Starting and finishing, {title}: {ours:.1f} s, {ours / theirs:.2f} of 0.3.0's")


def add_noise(source, target, noises, rng):
    events, names = earmark.read_events(source / "events.tsv"), {}
    for name in events.recordings:
        song, parts = read_audio(source / "audio" / name, RATE), []
        while sum(map(len, parts)) < len(song):
            noise = np.diff(read_audio(rng.choice(noises), RATE))  # Without its rumble.
            parts.append(noise * song.std() / (noise.std() + 1e-6) * 10 ** rng.uniform(0, 0.7))
        echo = np.append(1, 0.06 * rng.normal(size=6000) * np.exp(-np.arange(6000) / 1200))
        mixed = fftconvolve(song + np.concatenate(parts)[: len(song)], echo)[: len(song)]
        names[name] = f"{Path(name).stem}.wav"
        write_wav(target / "audio" / names[name], 0.9 * mixed / np.abs(mixed).max(), RATE)
    events.renamed(names, {}).write(target / "events.tsv")


def five_minutes(title, command, data):
    steps, idle = trained(command, data / "train", 5)
    print(f"{title}: {steps} steps, and {idle:.0f} s without any")
    detect = [*command, "detect", data / "test/audio", "--model", "model"]
    for name in ("events.tsv", "boxes.tsv"):
        Path(name).unlink(missing_ok=True)
    shutil.rmtree("scores", ignore_errors=True)
    run(*detect, "-o", "events.tsv", "--scores", "scores")
    run(*detect, "-o", "boxes.tsv", "--threshold", 0)
    options = {"durations": data / "test/audio", "interval": "bootstrap"}
    for estimate, name in (
        ("events.tsv", "event_f1"),
        ("boxes.tsv", "psds1_macro"),
        ("scores", "psds1_macro"),
    ):
        metric = earmark.evaluate(data / "test/events.tsv", estimate, metrics=name, **options)[name]
        print(f"  {name} of {estimate}: {metric.value:.3f} ({metric.low:.3f} to {metric.high:.3f})")


def noisy():
    noises = [path for name in NOISES for path in sorted((FINCH.parent / name).iterdir())]
    rng = np.random.default_rng(1)
    parts = np.array_split(rng.permutation(noises), [2 * len(noises) // 3])
    for side, own in zip(("train", "test"), parts, strict=True):
        add_noise(FINCH / side, Path("noisy", side), own, rng)
    for release, command in RELEASES.items():
        five_minutes(f"Noisy song, {release}", command, Path("noisy"))


def clean():
    five_minutes("Clean song", EARMARK, FINCH)


with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    os.environ["EARMARK_CACHE"] = f"{folder}/cache"
    for part in (overhead, noisy, clean):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
