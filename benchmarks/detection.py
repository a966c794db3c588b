"""Speed and memory of `earmark detect`. The baseline is the audio's own length.

python benchmarks/detection.py
"""

import tempfile
from functools import partial
from pathlib import Path

from common import EARMARK, run, timed, write_wav

import earmark


def report(name, audio_seconds, seconds, megabytes=None):
    memory = f"{megabytes:5.0f} MB" if megabytes else ""
    print(
        f"{name:38} {seconds:7.3f} s {audio_seconds / seconds:6.0f}x real time {memory}", flush=True
    )


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    detect = [*EARMARK, "detect"]
    short, hour = write_wav(folder / "short.wav", 10), write_wav(folder / "hour.wav", 3600)
    report("command, 10 s", 10, *run(*detect, short, repeats=5))
    report("command, 1 h", 3600, *run(*detect, hour, repeats=3))
    report("command, 1 h, --scores", 3600, *run(*detect, hour, "--scores", folder / "scores"))
    report("command, 5 h", 18000, *run(*detect, write_wav(folder / "long.wav", 18000)))
    (folder / "long.wav").unlink()
    report(
        "command, 1 h, 48 kHz stereo",
        3600,
        *run(*detect, write_wav(folder / "wide.wav", 3600, 48000, 2)),
    )
    (folder / "clips").mkdir()
    for index in range(5000):
        (folder / f"clips/{index}.wav").hardlink_to(short)
    batch = [*detect, folder / "clips", "-o", folder / "events"]
    report("command, 5,000 clips of 10 s", 50000, *run(*batch))
    report("  again, with nothing to do", 50000, *run(*batch))
    model = earmark.load_model()
    report("call, 10 s, model loaded", 10, timed(partial(model.detect, short)))
    report("call, 1 h, model loaded", 3600, timed(partial(model.detect, hour), 1))
