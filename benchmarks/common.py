"""Timing whole commands and calls."""

import os
import subprocess
import sys
import time
import wave
from pathlib import Path
from statistics import median

import numpy as np

from earmark.audio import read_audio

EARMARK = [sys.executable, "-m", "earmark"]
EXAMPLE = Path(__file__).parent.parent / "examples/example.flac"
# A Python that has release 0.3.0, with the train extra and a PyAV before 17.
EARLIER = [os.environ.get("EARLIER_PYTHON", "python"), "-m", "earmark"]
DATA = Path(os.environ.get("EARMARK_TEST_DATA", Path(__file__).parent.parent.parent / "shared"))

# A child's peak memory starts from its parent's, so a small process in between does the measuring.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run(*command, repeats=1, stdin=None):
    """A command's median seconds, and its peak megabytes."""
    results = []
    for _ in range(repeats):
        done = subprocess.run(
            [sys.executable, "-c", _MEASURE, *map(str, command)],
            capture_output=True,
            text=True,
            stdin=stdin,
        )
        if done.returncode:
            sys.exit(done.stderr)
        results.append(list(map(float, done.stdout.split())))
    scale = 1e6 if sys.platform == "darwin" else 1e6 / 1024
    return median(s for s, _ in results), max(m for _, m in results) / scale


def in_turn(*commands, repeats=5):
    """Each command's median seconds. They take turns, so a slow minute slows them all."""
    rounds = [[run(*command)[0] for command in commands] for _ in range(repeats)]
    return list(map(median, zip(*rounds, strict=True)))


def timed(call, repeats=5):
    """A call's median seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def write_wav(path, seconds, rate=16000, channels=1):
    """The example, again and again, at changing levels."""
    sound, rng = read_audio(EXAMPLE, rate), np.random.default_rng(0)
    path.parent.mkdir(exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        for _ in range(seconds // 10):
            part = np.roll(sound, rng.integers(len(sound))) * rng.uniform(3000, 30000)
            file.writeframes(np.repeat(part.astype("<i2"), channels).tobytes())
    return path
