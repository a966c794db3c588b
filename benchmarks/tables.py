"""Reading a million label rows and writing them again, beside pandas.

python benchmarks/tables.py
"""

import contextlib
import sys
import tempfile

import numpy as np
import pandas
from common import EARMARK, in_turn, run

ROWS = 1_000_000
PANDAS = "import pandas; pandas.read_table('a.tsv').to_csv('b.tsv', sep='\\t', index=False)"

rng = np.random.default_rng(0)
onset = rng.uniform(0, 590, ROWS).round(3)
table = pandas.DataFrame(
    {
        "filename": [f"site{row // 100_000}/{row // 100:05d}.wav" for row in range(ROWS)],
        "onset": onset,
        "offset": (onset + rng.uniform(0.1, 5, ROWS)).round(3),
        "event_label": rng.choice(["dog", "speech", "crying_baby", "car_horn", "rain"], ROWS),
        "confidence": rng.random(ROWS).round(6),
    }
)
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    for columns in (4, 5):
        table.iloc[:, :columns].to_csv("a.tsv", sep="\t", index=False)
        convert = [*EARMARK, "labels", "convert", "a.tsv", "-o", "c.tsv"]
        ours, theirs = in_turn(convert, [sys.executable, "-c", PANDAS], repeats=3)
        _, megabytes = run(*convert)
        print(f"{columns} columns: {ours / theirs:.2f} times pandas's time, {megabytes:.0f} MB")
