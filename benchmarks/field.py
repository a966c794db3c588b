"""A model on real recordings of homes, kitchens and places, and thresholds that suit them.

    python benchmarks/field.py MODEL            # With the model's own thresholds.
    python benchmarks/field.py MODEL choose     # With thresholds chosen on other sources.
    python benchmarks/field.py MODEL write      # Choose on all, and rewrite the offline decoder.

Which label a recording `holds`, and which it `may_hold`, was model-labelled from its title,
without listening. An event of any other label is wrong. A label counts as found in a recording that
holds it if it has an event there.
"""

import csv
import re
import sys
import zlib
from pathlib import Path

import numpy as np
from common import DATA

import earmark
from earmark.audio import read_duration

FIELD = DATA / "audio/field"
THRESHOLDS = np.arange(30, 98) / 100
LIMITS = np.searchsorted(THRESHOLDS, [0.8, 0.95])  # Lower ones give many wrong events elsewhere.
WRONG_AN_HOUR = 30  # The aim before those limits, in the recordings that choose.
FOLDS = 5


class Outcomes:
    """For each recording, label and threshold: the events there, and whether they may be."""

    def __init__(self, model):
        with (FIELD / "contents.tsv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        self.labels = np.array(model.labels)
        self.hours = np.array([read_duration(FIELD / row["filename"]) for row in rows]) / 3600
        self.holds = np.array([self.labels == row["holds"] for row in rows])
        may_hold = np.array([np.isin(self.labels, row["may_hold"].split()) for row in rows])
        self.unlisted = ~(self.holds | may_hold)
        self.absent = self.unlisted & ~np.array([np.isin(self.labels, implied(r)) for r in rows])
        self.fold = np.array([zlib.crc32(source(row["filename"]).encode()) % FOLDS for row in rows])
        self.surest = np.zeros(self.holds.shape)
        self.events = np.zeros((*self.holds.shape, len(THRESHOLDS)), int)
        row_of = {row["filename"]: index for index, row in enumerate(rows)}
        for event in model.using(threshold=0).detect(FIELD):
            cell = row_of[event.recording], model.labels.index(event.label)
            self.events[cell] += event.confidence > THRESHOLDS
            self.surest[cell] = max(self.surest[cell], event.confidence)

    def choose(self, rows):
        """Give each label the threshold at which a wrong event costs as much recall as elsewhere.

        A label has few recordings or none, so its curves are mixed with the mean of all labels'.
        """
        events, holds = self.events[rows], self.holds[rows, :, None]
        found, count = ((events > 0) & holds).sum(axis=0), holds.sum(axis=0)
        usual = (found / count.clip(1))[count[:, 0] > 0].mean(axis=0)
        slope = np.polyval(np.polyfit(THRESHOLDS, usual, 3), THRESHOLDS)
        recall = (found + 10 * slope) / (count + 10)
        wrong = (events * self.absent[rows, :, None]).sum(axis=0) / self.hours[rows].sum()
        expected = 0.7 * wrong + 0.3 * wrong.mean(axis=0)
        for price in np.geomspace(1e-3, 10, 200):
            chosen = (recall - price * expected).argmax(axis=1)
            if wrong[np.arange(len(chosen)), chosen].sum() <= WRONG_AN_HOUR:
                break
        return chosen.clip(*LIMITS)

    def show(self, chosen):
        """`chosen` has the index of a threshold for each recording and label."""
        events = np.take_along_axis(self.events, chosen[..., None], axis=2)[..., 0]
        held = np.flatnonzero(self.holds.any(axis=0))
        found = {self.labels[i]: (events[self.holds[:, i], i] > 0).mean() for i in held}
        wrong = (events * self.absent).sum(axis=0)
        print(f"Wrong events an hour: {wrong.sum() / self.hours.sum():.0f}")
        strictly = (events * self.unlisted).sum() / self.hours.sum()
        print(f"  with implied labels counted as wrong: {strictly:.0f}")
        print("  most of all", *(f"{self.labels[i]} {wrong[i]}" for i in np.argsort(-wrong)[:8]))
        print(f"Found, as a mean over {len(found)} labels: {np.mean([*found.values()]):.0%}")
        recordings = (events[self.holds] > 0).mean()
        print(f"  as a share of {self.holds.sum()} recordings: {recordings:.0%}")
        print(" ", *(f"{label} {share:.0%}" for label, share in found.items()))
        print(f"Mean average precision: {np.mean([*map(self.average_precision, held)]):.3f}")

    def average_precision(self, label):
        known = self.holds[:, label] | self.absent[:, label]
        hits = self.holds[known, label][np.argsort(-self.surest[known, label], kind="stable")]
        return (np.cumsum(hits) / np.arange(1, len(hits) + 1))[hits].mean()


def implied(row):
    """The table knows no drawers or microwaves, and lists running water only in some rows."""
    named = [label for label in ("drawer", "microwave") if label in row["filename"]]
    return named + ["running_water"] * ("pouring_water" in row["may_hold"])


def source(name):
    """A kitchen's file has its own Freesound number. Other numbered files may share a source."""
    return name if name.startswith("kitchen/") else re.sub(r"-?\d*\.ogg", "", name)


model = earmark.load_model(sys.argv[1])
outcomes = Outcomes(model)
if "choose" in sys.argv:
    by_fold = np.array([outcomes.choose(outcomes.fold != fold) for fold in range(FOLDS)])
    outcomes.show(by_fold[outcomes.fold])
elif "write" in sys.argv:
    rules = zip(model.labels, THRESHOLDS[outcomes.choose(outcomes.fold >= 0)], strict=True)
    rules = {label: model.decoder.default.changed(threshold=value) for label, value in rules}
    model.decoder.changed(labels=rules).save(Path(sys.argv[1], "decoder-offline.json"))
else:
    own = [rule.threshold for rule in model.decoder.rules(model.labels)]
    outcomes.show(np.broadcast_to(np.searchsorted(THRESHOLDS, own), outcomes.holds.shape))
