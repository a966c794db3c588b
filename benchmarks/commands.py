"""Every command and its Python call, on 10 and on 100 minutes of audio.

    python benchmarks/commands.py

The baseline is the audio's own length. That is scenes with five labels, or one long file.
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
from learning_data import as_tags

import earmark

LABELS = "cat,dog,rooster,siren,speech"
MINUTES = (10, 100)
BANK, BEDS = ((DATA / "audio" / name).resolve() for name in ("bank", "backgrounds"))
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
    events = earmark.detect("long/a.wav", labels="crow")
    events.select(slice(5)).write("crows.tsv")
    yield (
        "`find`, the first pass",
        "find long/a.wav --like crows.tsv",
        lambda: (shutil.rmtree("cache/features"), earmark.find("long/a.wav", like="crows.tsv")),
    )
    yield (
        "`find`, a further round",
        "find long/a.wav --like crows.tsv --suggest 20",
        lambda: earmark.find("long/a.wav", like="crows.tsv", suggest=20),
    )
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
    levels = {"start": start, "audio": "long", "levels": True}
    yield (
        "`summary --levels`",
        f"summary barks.tsv --start {start} --audio long --levels",
        lambda: earmark.summarise("barks.tsv", **levels),
    )
    yield (
        "`summary`, a diary with levels",
        f"summary barks.tsv --start {start} --audio long --levels -o diary.html",
        lambda: earmark.write_diary("barks.tsv", "diary.html", **levels),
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
    yield (
        "`train` with teachers",
        ["train", "a", "-o", "student", "--steps", 10, "--set", 'teachers=["m"]'],
        lambda: earmark.train("a", "made", steps=10, settings={"teachers": ["m"]}),
    )
    run(*EARMARK, "models", "export", "m", "-o", "m.onnx")
    run(*EARMARK, "models", "import", "onnx", "m.onnx", "-o", "own")
    yield (
        "`detect` with an ONNX file of one's own",
        "detect long/a.wav --model own",
        lambda: earmark.detect("long/a.wav", model="own"),
    )
    yield (
        "`train` a head on it",
        "train a -o head --steps 10 --start-from own",
        lambda: earmark.train("a", "made", steps=10, start_from="own"),
    )
    as_tags(earmark.read_events(truth)).write(truth, overwrite=True)
    yield (
        "`train` on tags",
        "train a -o weak --steps 10",
        lambda: earmark.train("a", "made", steps=10),
    )


def timings(minutes):
    """Each job's name, with the seconds of its command and of its call."""
    for name, arguments, call in jobs(minutes):
        words = arguments.split() if isinstance(arguments, str) else arguments
        command = run(*EARMARK, *words)[0]
        seconds = None
        for _ in range(bool(call) * (2 if minutes == MINUTES[0] else 1)):  # The first also imports.
            seconds = timed(call, 1)
            shutil.rmtree("made", ignore_errors=True)
        print(f"{name}, {minutes} min: {command:.2f} s, {seconds or 0:.2f} s", file=sys.stderr)
        yield name, (command, seconds)


rows = defaultdict(list)
for minutes in MINUTES:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["EARMARK_CACHE"] = f"{folder}/cache"
        for name, pair in timings(minutes):
            rows[name] += [f"{60 * minutes / seconds:,.0f}" if seconds else "" for seconds in pair]

print("| Times real time |", " | ".join(f"Command, {m} min | Call, {m} min" for m in MINUTES), "|")
print("|---" * (2 * len(MINUTES) + 1) + "|")
for name, cells in rows.items():
    print(f"| {name} |", " | ".join(cells), "|")
