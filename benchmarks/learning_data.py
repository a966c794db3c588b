"""The data of `learning.py`. What is trained on and what is tested on share no source.

| | Events to train on | Events to test on |
|---|---|---|
| development | ESC-50's folds 1 to 3 | Its fold 4 |
| test | Its folds 1 to 4 | Its fold 5, which `builtin` has not heard |

The backgrounds are those folds' clips of twelve ambient classes, and 44 longer ambiences, of which
each of the two keeps another quarter to test on.
"""

import csv
import os
import re
from itertools import product
from pathlib import Path

import numpy as np
from common import DATA

import earmark
from earmark import Events
from earmark.audio import read_audio, read_rate
from earmark.audio.wav import write_wav
from earmark.synthesis.bank import shuffled

AUDIO = DATA / "audio"
RATE = 16000
AMBIENT = """airplane chirping_birds crackling_fire crickets engine helicopter rain sea_waves train
vacuum_cleaner washing_machine wind""".split()
# Task 2's backgrounds are vehicles, streets, shores and rooms with people.
LIKE_TUT = re.compile(
    "airplane|engine|helicopter|train[-.]|boat|car|city|waves|wind-|washing|coffee|office|library"
    "|conversation"
)


def table(path, delimiter="\t"):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target.resolve())


def make_banks(home, mode):
    """Make `train-bank`, `test-bank`, and the backgrounds of each, all and those of a town."""
    for row in table(AUDIO / "bank/credits.tsv"):
        side = "test" if mode == "development" and row["fold"] == "4" else "train"
        link(home / f"{side}-bank" / row["filename"], AUDIO / "bank" / row["filename"])
    if mode == "test":
        esc = Path(os.environ["ESC50"])
        trained = {row["source"] for row in table(AUDIO / "bank/credits.tsv")}
        for row in table(esc / "meta/esc50.csv", ","):
            if row["fold"] == "5" and row["src_file"] not in trained:
                label = row["category"].replace("door_wood", "door")
                samples = read_audio(esc / "audio" / row["filename"], RATE)
                write_wav(home / "test-bank" / label / row["filename"], samples, RATE)
    beds = [*AUDIO.glob("backgrounds/*.ogg"), *AUDIO.glob("field/places/*.ogg")]
    source = {path: re.sub(r"-\d$", "", path.stem) for path in beds}
    quarter = {name: index % 4 for index, name in enumerate(shuffled(source.values()))}
    for path in beds:
        own = quarter[source[path]]
        if mode == "test" or own != 0:
            side = "test" if own == (0 if mode == "test" else 1) else "train"
            link(home / f"{side}-backgrounds" / path.name, path)
    for side, label in product(("train", "test"), AMBIENT):
        for path in (home / f"{side}-bank" / label).iterdir():
            samples = read_audio(path, RATE)
            if len(samples) > 4.9 * RATE and (samples == 0).mean() < 0.02:  # It is not padded.
                link(home / f"{side}-backgrounds" / f"{label}-{path.name}", path)
    for side in ("train", "test"):
        for path in (home / f"{side}-backgrounds").iterdir():
            if LIKE_TUT.search(path.name):
                link(home / f"{side}-town" / path.name, path)


def scenes(home, name, side, labels, count, seed=0, beds="backgrounds", **options):
    """The labels of a folder of scenes, which is made the first time."""
    if not (home / name).exists():
        options |= {"labels": labels, "count": count, "seed": seed}
        options["backgrounds"] = home / f"{side}-{beds}"
        earmark.synthesise(home / f"{side}-bank", home / name, **options)
    return earmark.read_events(home / name / "events.tsv")


def cut(audio, events, seconds, folder):
    """Cut recordings into clips, and return their events. A sliver at an end is no event."""
    rows, durations = [], {}
    for name, own in events.by_recording():
        samples = read_audio(audio / name, rate := read_rate(audio / name))
        for start in range(0, len(samples) // rate - seconds + 1, seconds):
            durations[clip := f"{Path(name).stem}-{start}.wav"] = seconds
            write_wav(folder / clip, samples[start * rate : (start + seconds) * rate], rate)
            for _, onset, offset, label, _ in own:
                first, last = max(onset - start, 0), min(offset - start, seconds)
                if last - first > min(0.25, (offset - onset) / 2):
                    rows.append((clip, first, last, label))
    return Events.from_rows(rows, durations)


def as_tags(events):
    rows = dict.fromkeys((event.recording, np.nan, np.nan, event.label) for event in events)
    return Events.from_rows(rows, events.durations)


def annotated(events, labels, seconds):
    """Three of nine annotators a scene. Three are careful, and six miss, shift and mistake."""
    rng, rows, who = np.random.default_rng(0), [], []
    for _, own in events.by_recording():
        for person in rng.choice(9, 3, replace=False):
            slip, shift = (0.02, 0.03) if person < 3 else (0.25, 0.3)
            for name, *times, label, _ in own:
                if rng.random() > slip:
                    times = np.sort(np.clip(rng.normal(times, shift), 0, seconds))
                    heard = rng.choice(labels) if rng.random() < slip else label
                    rows.append((name, *times, heard))
                    who.append(f"simulated {person}")
    return Events(*zip(*rows, strict=True), {"annotator": np.array(who, object)})
