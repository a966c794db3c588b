"""Speed and memory of `detect` and `listen`, and the cost of each of many files.

EARLIER_PYTHON=... python benchmarks/detection.py
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from common import EARLIER, EARMARK, EXAMPLE, in_turn, run, write_wav

import earmark
from earmark.audio import read_audio, wav

FILES = 20_000


def long_files():
    for name, seconds, repeats in (("10 s", 10, 9), ("1 h", 3600, 7), ("5 h", 18000, 1)):
        path = write_wav(Path("long/a.wav"), seconds)
        ours, theirs = in_turn(*([*c, "detect", path] for c in (EARMARK, EARLIER)), repeats=repeats)
        _, megabytes = run(*EARMARK, "detect", path)
        print(
            f"detect, {name}: {ours:.2f} s, {seconds / ours:.0f} times real time, "
            f"{theirs / ours:.2f} times as fast as 0.3.0, {megabytes:.0f} MB"
        )


def listening():
    path = write_wav(Path("long/a.wav"), 600)
    piped = (["sh", "-c", f"cat {path} | {' '.join(c)} listen -"] for c in (EARMARK, EARLIER))
    ours, theirs, detect = in_turn(*piped, [*EARMARK, "detect", path], repeats=3)
    print(
        f"listen, 10 min: {ours:.2f} s, {ours / detect:.1f} times detect's time, "
        f"{theirs / ours:.2f} times as fast as 0.3.0"
    )


def many_files():
    """The same audio and events as files of a second, and as one file, which is the baseline."""
    sound = read_audio(EXAMPLE, 16000)
    for index in range(FILES):
        second = sound[index * 997 % (len(sound) - 16000) :][:16000]
        wav.write_wav(Path(f"many/{index}.wav"), second, 16000)
    write_wav(Path("one/0.wav"), FILES)
    for name, places in (("many", lambda i: (i, 0)), ("one", lambda i: (0, i))):
        rows = [(f"{n}.wav", at + 0.2, at + 0.7, "dog") for n, at in map(places, range(FILES))]
        earmark.Events.from_rows(rows).write(f"{name}.tsv")
    jobs = {
        "detect, to one table": "detect {0} -o out/a.tsv",
        "detect, to a file each": "detect {0} -o out/",
        "clips": "clips {0} {0}.tsv -o out --pad 0",
        "labels check": "labels check {0}.tsv --durations {0}",
    }
    for job, words in jobs.items():
        seconds = []
        for name in ("many", "one"):
            shutil.rmtree("out", ignore_errors=True)
            seconds.append(run(*EARMARK, *words.format(name).split())[0])
        many, one = seconds
        print(
            f"{job}, {FILES} files: {many:.1f} s, {many / one:.1f} times the time of one file, "
            f"{1000 * (many - one) / FILES:.2f} ms a file more"
        )


with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    long_files()
    listening()
    many_files()
