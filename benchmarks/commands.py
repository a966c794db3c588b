"""Every command and its Python call, on 1, 10 and 100 minutes of scenes with five labels.

    python benchmarks/commands.py [PEER_PYTHON]

PEER_PYTHON has `sed_scores_eval`, as in `metrics.py`. Jobs without a peer have the audio's length
as their baseline, and `detect` also YAMNet's stated 250 times real time.
"""

import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

from common import DATA, EARMARK, run, timed, write_wav

import earmark

LABELS = "cat,dog,rooster,siren,speech"
MINUTES = (1, 10, 100)
BANK, BEDS = ((DATA / "audio" / name).resolve() for name in ("bank", "backgrounds"))
PEER = (
    [Path(sys.argv[1]).absolute(), Path(__file__).with_name("peer.py").resolve()]
    if sys.argv[1:]
    else None
)
logging.getLogger("earmark").addHandler(logging.NullHandler())


def jobs(minutes):
    """Each job's command, and its call if it has one. They run in order, in one folder."""
    count, truth, start = 6 * minutes, "a/events.tsv", "2026-03-14T02:10"
    yield (
        f"synth {BANK} --backgrounds {BEDS} --labels {LABELS} --count {count} -o a",
        lambda: earmark.synthesise(BANK, "b", backgrounds=BEDS, labels=LABELS, count=count),
    )
    yield (
        f"detect a/audio --labels {LABELS} -o e.tsv --scores s",
        lambda: earmark.detect("a/audio", labels=LABELS),
    )
    yield "decode s", lambda: earmark.Decoder().decode(earmark.read_scores("s"))
    yield (
        f"evaluate {truth} s --metrics psds1",
        lambda: earmark.evaluate(truth, "s", metrics="psds1"),
    )
    yield (
        f"compare {truth} s e.tsv --metrics event_f1",
        lambda: earmark.compare(truth, ["s", "e.tsv"], metrics="event_f1"),
    )
    yield f"tune {truth} s -o d.json", lambda: earmark.tune(truth, "s")
    yield f"labels convert {truth} -o c.json", lambda: earmark.read_events(truth).write("c.json")
    yield f"labels check {truth}", None
    yield (
        f"labels merge {truth} e.tsv",
        lambda: earmark.combine_annotators(earmark.read_events(truth)),
    )
    earmark.Events.from_rows([("a", 2 * i, 2 * i + 1, "dog") for i in range(30 * minutes)]).write(
        "one.tsv"
    )
    yield f"summary one.tsv --start {start}", lambda: earmark.summarise("one.tsv", start=start)
    yield "clips a/audio e.tsv -o clips", None
    yield (
        f"report a/audio e.tsv --reference {truth}",
        lambda: earmark.write_report("a/audio", "e.tsv", "b.html", reference=truth),
    )
    write_wav(Path("live/a.wav"), max(10, 6 * minutes))
    yield "listen -", None
    yield "train a -o m --steps 10", lambda: earmark.train("a", "n", steps=10)


rows, peers = {}, []
with tempfile.TemporaryDirectory() as temporary:
    for minutes in MINUTES:
        (folder := Path(temporary, str(minutes))).mkdir()
        os.chdir(folder)
        for command, call in jobs(minutes):
            words = command.split()
            with Path("live/a.wav" if "listen" in words else os.devnull).open("rb") as stdin:
                seconds = run(*EARMARK, *words, stdin=stdin)[0]
            if call and minutes == MINUTES[0]:  # Its imports are not counted.
                call()
                for made in ("b", "n"):
                    shutil.rmtree(made, ignore_errors=True)
            name = " ".join(words[: 1 + (words[0] == "labels")])
            rows.setdefault(name, []).append((seconds, call and timed(call, 1)))
    if PEER:
        Path("d.tsv").write_text(
            "filename\tduration\n" + "".join(f"{p.name}\t10\n" for p in Path("a/audio").iterdir())
        )
        peers = run(*PEER, "a/events.tsv", "s", "d.tsv", "psds1")
    os.chdir(DATA.anchor or "/")

print("| Seconds: command, call |", " | ".join(f"{m} min" for m in MINUTES), "| Times real time |")
print("|---" * (len(MINUTES) + 2) + "|")
for name, times in rows.items():
    cells = [", ".join(f"{seconds:.2f}" for seconds in pair if seconds) for pair in times]
    speed = 60 * MINUTES[-1] / times[-1][0] / (10 if name == "listen" else 1)
    print(f"| `{name}` |", " | ".join(cells), f"| {speed:,.0f} |")
print(f"detect is {60 * MINUTES[-1] / rows['detect'][-1][0] / 250:.1f} times as fast as YAMNet.")
if peers:
    print(f"evaluate is {peers[0] / rows['evaluate'][-1][0]:.1f} times as fast as sed_scores_eval.")
