"""Every command and its Python call, on 1, 10 and 100 minutes of scenes with five labels.

    python benchmarks/commands.py [PEER_PYTHON]

PEER_PYTHON has `sed_scores_eval`, as in `metrics.py`. Jobs without a peer have the audio's length
as their baseline, and `detect` also YAMNet's stated 250 times real time.
"""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from common import DATA, EARMARK, run, timed, write_wav

import earmark

LABELS = "cat,dog,rooster,siren,speech"
MINUTES = (1, 10, 100)
YAMNET_SPEED = 250
BANK, BEDS = ((DATA / "audio" / name).resolve() for name in ("bank", "backgrounds"))
PEER = sys.argv[1:] and [
    Path(sys.argv[1]).absolute(),
    Path(__file__).resolve().with_name("peer.py"),
]
PEER_ROW = "`sed_scores_eval`, the same job"
logging.getLogger("earmark").addHandler(logging.NullHandler())


def jobs(minutes):
    """Each job's name, its arguments, and its call if it has one. They run in order."""
    count, truth, start = 6 * minutes, "a/events.tsv", "2026-03-14T02:10"
    write_wav(Path("long/a.wav"), 60 * minutes)
    barks = [("a", 2 * i, 2 * i + 1, "dog") for i in range(30 * minutes)]
    earmark.Events.from_rows(barks).write("barks.tsv")
    yield (
        "`synth`",
        ["synth", BANK, "--backgrounds", BEDS, "--labels", LABELS, "--count", count, "-o", "a"],
        lambda: earmark.synthesise(BANK, "made", backgrounds=BEDS, labels=LABELS, count=count),
    )
    yield "`detect`, one file", "detect long/a.wav", lambda: earmark.detect("long/a.wav")
    yield "`detect`, clips of 10 s", "detect a/audio -o e.tsv", lambda: earmark.detect("a/audio")
    yield "`detect --scores`", f"detect a/audio --labels {LABELS} --scores s", None
    yield "`listen`", "listen -", None
    yield "`decode`", "decode s", lambda: earmark.Decoder().decode(earmark.read_scores("s"))
    yield (
        "`evaluate`",
        f"evaluate {truth} s --metrics psds1",
        lambda: earmark.evaluate(truth, "s", metrics="psds1"),
    )
    yield (
        "`compare`",
        f"compare {truth} s e.tsv --metrics event_f1",
        lambda: earmark.compare(truth, ["s", "e.tsv"], metrics="event_f1"),
    )
    yield "`tune`", f"tune {truth} s -o d.json", lambda: earmark.tune(truth, "s")
    yield (
        "`labels convert`",
        f"labels convert {truth} -o c.json",
        lambda: earmark.read_events(truth).write("c.json"),
    )
    yield "`labels check`", f"labels check {truth}", None
    yield (
        "`labels merge`",
        f"labels merge {truth} e.tsv",
        lambda: earmark.combine_annotators(earmark.read_events(truth)),
    )
    yield (
        "`summary`",
        f"summary barks.tsv --start {start}",
        lambda: earmark.summarise("barks.tsv", start=start),
    )
    yield "`clips`", "clips a/audio e.tsv -o clips", None
    yield (
        "`report`",
        f"report a/audio e.tsv --reference {truth}",
        lambda: earmark.write_report("a/audio", "e.tsv", "b.html", reference=truth),
    )
    yield (
        "`train`, 10 steps",
        "train a -o m --steps 10",
        lambda: earmark.train("a", "made", steps=10),
    )
    yield "`models export`", "models export m -o m.onnx", None


def timings(minutes):
    """Each job's name, with the seconds of its command and of its call."""
    for name, arguments, call in jobs(minutes):
        words = arguments.split() if isinstance(arguments, str) else arguments
        with Path("long/a.wav" if "listen" in words else os.devnull).open("rb") as stdin:
            command = run(*EARMARK, *words, stdin=stdin)[0]
        seconds = None
        for _ in range(bool(call) * (2 if minutes == MINUTES[0] else 1)):  # The first also imports.
            seconds = timed(call, 1)
            shutil.rmtree("made", ignore_errors=True)
        yield name, (command, seconds)
        if PEER and words[0] == "evaluate":
            lengths = "".join(f"{path.name}\t10\n" for path in Path("a/audio").iterdir())
            Path("d.tsv").write_text(f"filename\tduration\n{lengths}")
            yield PEER_ROW, (run(*PEER, "a/events.tsv", "s", "d.tsv", "psds1")[0], None)


rows = defaultdict(list)
for minutes in MINUTES:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, pair in timings(minutes):
            rows[name].append(pair)

print("| Seconds: command, call |", " | ".join(f"{m} min" for m in MINUTES), "| Times real time |")
print("|---" * (len(MINUTES) + 2) + "|")
for name, times in rows.items():
    cells = [", ".join(f"{seconds:.2f}" for seconds in pair if seconds) for pair in times]
    print(f"| {name} |", " | ".join(cells), f"| {60 * MINUTES[-1] / times[-1][0]:,.0f} |")
largest = {name: times[-1][0] for name, times in rows.items()}
speed = 60 * MINUTES[-1] / largest["`detect`, one file"]
print(f"\ndetect is {speed / YAMNET_SPEED:.1f} times as fast as YAMNet's stated figure.")
if PEER:
    print(f"evaluate is {largest[PEER_ROW] / largest['`evaluate`']:.1f} times as fast as the peer.")
