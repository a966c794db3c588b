import numpy as np
import pandas as pd
import pytest
from helpers import simulated_system
from scipy import stats

import earmark
from earmark import Events
from earmark.metrics.resampling import Bootstrap

METRICS = [
    "psds1",
    "psds2",
    "psds1_macro",
    "mpauc",
    "event_f1_optimal",
    "event_er",
    "segment_f1_macro",
]
OPTIONS = {"metrics": METRICS, "max_rate": 150}
TRUTH, SCORES, DURATIONS = simulated_system(0, count=16, noise=0.15)
NAMES = list(SCORES)


def on(names, scores=SCORES):
    """The figures on just these recordings. One that is named twice counts twice."""
    events = [
        (str(i), *e[1:4]) for i, name in enumerate(names) for e in TRUTH if e.recording == name
    ]
    own = {str(i): scores[name] for i, name in enumerate(names)}
    truth = Events.from_rows(events, dict.fromkeys(own, 10))
    truth = Events(
        truth.recording, truth.onset, truth.offset, truth.label, {}, truth.durations, TRUTH.labels
    )
    return np.array([m.value for m in earmark.evaluate(truth, own, **OPTIONS).values()])


def jackknife(whole, partial):
    count = len(partial)
    pseudo = count * whole - (count - 1) * np.array(partial)
    margin = stats.t.ppf(0.975, count - 1) * stats.sem(pseudo)
    return pseudo.mean(axis=0) - margin, pseudo.mean(axis=0) + margin, pseudo.mean(axis=0)


def table(result, *keys):
    return np.array([[getattr(metric, key) for metric in result.values()] for key in keys])


@pytest.mark.parametrize("size", [1, 4])
def test_the_jackknife_equals_leaving_each_recording_or_group_out(size):
    home = {name: index // size for index, name in enumerate(NAMES)}
    metadata = pd.DataFrame({"filename": NAMES, "home": home.values()})
    result = earmark.evaluate(
        TRUTH, SCORES, **OPTIONS, interval="jackknife", metadata=metadata, group="home"
    )
    partial = [on([n for n in NAMES if home[n] != out]) for out in set(home.values())]
    expected = jackknife(on(NAMES), partial)
    assert table(result, "low", "high", "corrected") == pytest.approx(np.array(expected), abs=1e-6)


def test_the_jackknife_by_segment_equals_leaving_each_segment_out():
    truth, found = np.random.default_rng(0).random((2, 40, 3)) < 0.4

    def events(active):
        return Events.from_rows(("a.wav", t, t + 1, "xyz"[c]) for t, c in np.argwhere(active))

    def figures(keep):
        t, f = truth[keep], found[keep]
        errors = np.maximum((t & ~f).sum(axis=1), (f & ~t).sum(axis=1)).sum()
        return np.array([errors / t.sum(), 2 * (t & f).sum() / (t.sum() + f.sum())])

    options = {"protocol": "dcase2017-task3", "interval": "jackknife", "durations": {"a.wav": 40}}
    result = earmark.evaluate(events(truth), events(found), **options)
    expected = jackknife(figures(slice(None)), [figures(np.arange(40) != i) for i in range(40)])
    assert table(result, "low", "high", "corrected") == pytest.approx(np.array(expected))


def test_the_bootstrap_equals_scoring_each_resample():
    result = earmark.evaluate(TRUTH, SCORES, **OPTIONS, resamples=12, seed=3, level=0.8)
    weights = Bootstrap(np.argsort(np.argsort(NAMES)), 12, 3).matrix[1:]
    assert (weights.sum(axis=1) == len(NAMES)).all() and weights.max() > 1
    expected = np.quantile([on(np.repeat(NAMES, row)) for row in weights], [0.1, 0.9], axis=0)
    assert table(result, "low", "high") == pytest.approx(expected, abs=1e-7)


def test_results_by_a_column_equal_scoring_each_group(tmp_path):
    rooms = ["hall", "Kitchen;hall", "kitchen", ""] * 4
    pd.DataFrame({"filename": NAMES, "room": rooms}).to_csv(tmp_path / "m.csv")
    result = earmark.evaluate(TRUTH, SCORES, **OPTIONS, metadata=tmp_path / "m.csv", by="Room")
    assert list(result.groups) == ["Kitchen", "hall"]
    for group, own in result.groups.items():
        names = [
            name for name, room in zip(NAMES, rooms, strict=True) if group.lower() in room.lower()
        ]
        assert table(own, "value")[0] == pytest.approx(on(names))


def test_runs_give_a_mean_a_deviation_and_a_wider_interval():
    runs = [
        simulated_system(seed, count=16, noise=noise)[1]
        for seed, noise in enumerate([0.02, 0.1, 0.3])
    ]
    each = np.array([on(NAMES, run) for run in runs])
    result = earmark.evaluate(TRUTH, runs, **OPTIONS, resamples=200)
    assert table(result, "value", "deviation") == pytest.approx(
        np.array([each.mean(axis=0), each.std(axis=0, ddof=1)])
    )
    single = earmark.evaluate(TRUTH, [runs[1]] * 3, **OPTIONS, resamples=200)["psds1"]
    assert result["psds1"].high - result["psds1"].low > 2 * (single.high - single.low)


def test_a_comparison_is_paired():
    worse = simulated_system(1, count=16, noise=0.4)[1]
    result = earmark.compare(
        TRUTH, {"a": SCORES, "same": SCORES, "worse": worse}, **OPTIONS, resamples=100
    )
    assert not table(result.differences["same"], "value", "low", "high").any()
    assert table(result.differences["worse"], "value")[0] == pytest.approx(
        on(NAMES, worse) - on(NAMES)
    )
    assert result.differences["worse"]["mpauc"].high < 0
