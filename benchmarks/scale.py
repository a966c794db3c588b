"""`evaluate` on large jobs. The scores are noise over the events: the worst case for its trees.

python benchmarks/scale.py
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import EARMARK, run

import earmark
from earmark.scores import LazyScores


def make_job(recordings, seconds, classes, events_each):
    rng, labels = np.random.default_rng(0), [f"class {c}" for c in range(classes)]
    onsets = rng.uniform(0, seconds - 3, (recordings, events_each)).round(3)
    offsets = onsets + rng.uniform(0.3, 3, onsets.shape).round(3)
    columns = rng.integers(classes, size=onsets.shape)
    durations = {f"r{r}": seconds for r in range(recordings)}

    def scores(r):
        values = 0.55 * np.random.default_rng(r).random((seconds * 25, classes), np.float32)
        for onset, offset, column in zip(onsets[r], offsets[r], columns[r], strict=True):
            values[int(onset * 25) : int(offset * 25), column] += 0.4
        return earmark.Scores(values, labels, hop=0.04)

    rows = [
        (f"r{r}", onsets[r, e], offsets[r, e], labels[columns[r, e]])
        for r, e in np.ndindex(onsets.shape)
    ]
    lazy = LazyScores({f"r{r}": partial(scores, r) for r in range(recordings)})
    return earmark.Events.from_rows(rows, durations), lazy


JOBS = {"day": (1, 86400, 15, 15000), "clips": (15000, 10, 400, 4)}

if len(sys.argv) > 1:
    print(earmark.evaluate(*make_job(*JOBS[sys.argv[1]]), metrics=sys.argv[2] or None))
    sys.exit()


def report(name, *command, hours=24):
    seconds, megabytes = run(*command)
    print(f"{name:60} {3600 * hours / seconds:6.0f} times real time {megabytes:6.0f} MB")


run(sys.executable, __file__, "day", "")  # Compiles.
report("call, 24 h, 15 classes, usual metrics", sys.executable, __file__, "day", "")
with tempfile.TemporaryDirectory() as temporary:
    truth, lazy = make_job(*JOBS["day"])
    truth.write(reference := Path(temporary) / "reference.tsv")
    lazy["r0"].write((folder := Path(temporary) / "scores") / "r0.tsv")
    report("command, 24 h, usual metrics", *EARMARK, "evaluate", reference, folder)
report(
    "call, 15,000 clips, 400 classes, psds1, psds2, mpauc",
    sys.executable,
    __file__,
    "clips",
    "psds1,psds2,mpauc",
    hours=15000 * 10 / 3600,
)
