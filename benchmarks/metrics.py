"""`evaluate` and `tune` against `sed_scores_eval`, on the 1,168 DESED validation clips.

python -m venv peer && peer/bin/pip install 'pandas<3' sed_scores_eval setuptools
python benchmarks/metrics.py peer/bin/python
"""

import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import DATA, EARMARK, in_turn, run, timed

import earmark

METRICS = ["psds1", "psds2", "mpauc", "segment_f1_optimal", "event_f1_optimal"]
# A stated baseline, not measured here: one setting of the sebbs package with its PSDS1 took 3.8 s
# on two cores, where sed_scores_eval's PSDS1 took 2.8 s.
SEBBS_SECONDS, ITS_PSDS1_SECONDS = 3.8, 2.8


def report(name, ours, theirs):
    print(f"{name:44} {ours:9.5f} s against {theirs:7.2f} s {theirs / ours:7.1f}x", flush=True)


def few_clips(truth, scores, lengths, folder):
    """The reference, scores and durations of 30 clips. The peer needs every class among them."""
    rng, chosen = np.random.default_rng(0), truth.select(slice(0))
    while len(set(chosen.label)) < len(truth.labels):
        chosen = truth.within(set(rng.choice(truth.recordings, 30, replace=False)))
    (folder / "scores").mkdir(parents=True)
    for name in chosen.recordings:
        shutil.copy(scores / Path(name).with_suffix(".tsv"), folder / "scores")
    chosen.write(folder / "reference.tsv")
    rows = "".join(f"{name}\t{lengths[name]}\n" for name in chosen.recordings)
    (folder / "durations.tsv").write_text(f"filename\tduration\n{rows}")
    return folder / "reference.tsv", folder / "scores", folder / "durations.tsv"


with tempfile.TemporaryDirectory() as temporary:
    scores = Path(temporary) / "scores"
    subprocess.run([sys.executable, DATA / "metrics/unpack.py", scores], check=True)
    reference = DATA / "metrics/desed/validation.tsv"
    durations = DATA / "metrics/desed/validation_durations.tsv"
    peer = [sys.argv[1], Path(__file__).with_name("peer.py"), reference, scores, durations]
    theirs = json.loads(subprocess.check_output([*peer, *METRICS, "bootstrap 20"]))

    inputs = earmark.read_events(reference), earmark.read_scores(scores)
    lengths = earmark.read_events(durations).durations
    evaluate = partial(earmark.evaluate, *inputs, durations=lengths)
    evaluate(metrics=METRICS)  # Compiles, or loads what was compiled.
    for name in METRICS:
        report(f"call, {name}", timed(partial(evaluate, metrics=name)), theirs[name])
    ours = timed(partial(evaluate, metrics="psds1", resamples=1000), 3) / 1000
    report(
        "call, one bootstrap resample of psds1",
        ours,
        (theirs["bootstrap 20"] - theirs["psds1"]) / 20,
    )

    files = [reference, scores, "--durations", durations]
    for names in (METRICS[:1], METRICS):
        command = [*EARMARK, "evaluate", *files, "--metrics", ",".join(names)]
        report(f"command, {len(names)} metric(s)", *in_turn(command, [*peer, *names], repeats=3))
    few = few_clips(inputs[0], scores, lengths, Path(temporary) / "few")
    command = [*EARMARK, "evaluate", *few[:2], "--durations", few[2], "--metrics", "psds1"]
    report("command, 30 clips", *in_turn(command, [*peer[:2], *few, "psds1"], repeats=9))

    tune = [*EARMARK, "tune", *files, "-o", Path(temporary) / "decoder.json"]
    ours, _ = run(*tune, "--grid", "standard", repeats=5)
    report("tune command, 18 settings, sebbs as stated", ours, 18 * SEBBS_SECONDS)
    report(
        "  sebbs scaled to this machine",
        ours,
        18 * SEBBS_SECONDS * theirs["psds1"] / ITS_PSDS1_SECONDS,
    )
    print(f"tune command, default grid: {run(*tune)[0]:.1f} s")
