"""The engine against the slow, obvious version, and against other tools' figures."""

import json
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np
import outside_answers as outside
import pytest
import slow_metrics as slow
from hypothesis import given, settings
from hypothesis import strategies as st

import earmark
from earmark import Events, OperatingPoints, Scores
from earmark.metrics import curves, trees

FRAMES, NAMES, LABELS = 12, "pqrs", "abc"
LEVELS = [-np.inf, 0.1, 0.3, 0.5, 0.7, 0.9]
THRESHOLDS = [-1, 0.2, 0.4, 0.5, 0.8, 1]
SHARE = st.sampled_from([Fraction(1, 10), Fraction(1, 2), Fraction(7, 10), Fraction(1)])
EVENT = st.builds(
    lambda name, onset, length, label: (name, onset, min(FRAMES, onset + length), label),
    st.sampled_from(NAMES[:2] * 2 + NAMES),
    st.integers(0, FRAMES - 1),
    st.integers(1, 8),
    st.sampled_from(LABELS),
)
DURATIONS = dict.fromkeys(NAMES, FRAMES)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Small as these jobs are, Numba runs their loops, except where a test says otherwise."""
    monkeypatch.setattr("earmark.metrics._python_steps_left", 0)


@st.composite
def systems(draw):
    """A reference, an estimate in one of its forms, and the detections at each threshold."""
    truth = draw(st.lists(EVENT, min_size=1, max_size=10))
    near = st.builds(
        lambda e, a, b: (e[0], max(0, e[1] - a), min(FRAMES, e[2] + b), e[3]),
        *(st.sampled_from(truth), st.integers(0, 2), st.integers(0, 2)),
    )
    form = draw(st.sampled_from(["scores", "scores", "boxes", "points"]))
    if form == "scores":
        rng = np.random.default_rng(draw(st.integers(0, 10**6)))
        level = rng.integers(draw(st.integers(1, 6)), size=(len(NAMES), FRAMES, len(LABELS)))
        for name, onset, offset, label in truth:
            level[NAMES.index(name), onset:offset, LABELS.index(label)] += rng.integers(4)
        values = dict(zip(NAMES, np.take(LEVELS, level.clip(0, 5)), strict=True))
        estimate = {name: Scores(own, list(LABELS), hop=1) for name, own in values.items()}
        return truth, estimate, [slow.from_scores(values, LABELS, t) for t in THRESHOLDS]
    if form == "boxes":
        boxes = draw(st.lists(st.tuples(EVENT | near, st.sampled_from(LEVELS[1:])), max_size=12))
        boxes.append((truth[0], 0.1))
        estimate = Events.from_rows([(*event, level) for event, level in boxes], DURATIONS)
        return truth, estimate, [[e for e, level in boxes if level > t] for t in THRESHOLDS]
    points = [*draw(st.lists(st.lists(EVENT | near, max_size=6), max_size=3)), [], truth[:1]]
    return truth, OperatingPoints([Events.from_rows(p, DURATIONS) for p in points]), points


def labels_of(truth):
    return sorted({event[3] for event in truth})


def evaluate(truth, estimate, **options):
    return earmark.evaluate(Events.from_rows(truth), estimate, durations=DURATIONS, **options)


def per_label(metric):
    return list(metric.per_label.values())


@settings(max_examples=400)
@given(
    systems(),
    SHARE,
    SHARE,
    SHARE,
    st.sampled_from([0, 0.5]),
    st.sampled_from([0, 1, 2]),
    st.sampled_from([50, 160, 400, 3000]),
)
def test_psds(system, dtc, gtc, cttc, alpha_ct, alpha_st, max_rate):
    truth, estimate, points = system
    numbers = {
        "dtc": dtc,
        "gtc": gtc,
        "cttc": cttc,
        "alpha_ct": alpha_ct,
        "alpha_st": alpha_st,
        "max_rate": max_rate,
    }
    result = evaluate(
        truth, estimate, metrics="psds1,psds1_macro", **{k: float(v) for k, v in numbers.items()}
    )
    overall, each = slow.psds(
        truth, points, labels_of(truth), len(NAMES) * FRAMES / 3600, **numbers
    )
    assert result["psds1"].value == pytest.approx(overall, abs=1e-7)
    assert per_label(result["psds1"]) == pytest.approx(each, abs=1e-9)
    assert result["psds1_macro"].value == pytest.approx(each.mean(), abs=1e-9)


@settings(max_examples=300)
@given(systems(), SHARE, st.integers(0, 3), st.integers(1, 5))
def test_f1_at_one_and_at_the_best_threshold(system, share, collar, length):
    truth, estimate, points = system

    def by_intersection(found, label):
        hits, alarms, present = slow.intersections(truth, found, label, share, share)
        return hits, len(alarms), present

    families = {
        "segment": lambda found, label: slow.segments(truth, found, label, length),
        "tagging": lambda found, label: slow.segments(truth, found, label, FRAMES),
        "event": lambda found, label: slow.collars(truth, found, label, collar, share),
        "onset": lambda found, label: slow.collars(truth, found, label, collar, None),
        "iou": lambda found, label: slow.overlaps(truth, found, label, share / 2),
        "intersection": by_intersection,
    }
    forms = ["_optimal"] if isinstance(estimate, OperatingPoints) else ["_optimal", "", "_macro"]
    result = evaluate(
        truth,
        estimate,
        metrics=[f"{family}_f1{form}" for family in families for form in forms],
        **{"threshold": 0.5, "segment": length, "collar": collar, "onset_collar": collar},
        **dict.fromkeys(["offset_ratio", "dtc", "gtc"], float(share)),
        iou=float(share / 2),
    )
    for family, count in families.items():
        best = [
            max(slow.f1(*count(found, label)) for found in points) for label in labels_of(truth)
        ]
        assert per_label(result[f"{family}_f1_optimal"]) == pytest.approx(best)
        if "" in forms:
            counts = [count(points[THRESHOLDS.index(0.5)], label) for label in labels_of(truth)]
            assert result[f"{family}_f1"].value == pytest.approx(slow.f1(*np.sum(counts, axis=0)))
            assert result[f"{family}_f1_macro"].value == pytest.approx(
                np.mean([slow.f1(*c) for c in counts])
            )


@settings(max_examples=150)
@given(
    systems(), st.lists(EVENT, max_size=4), st.lists(EVENT, max_size=3), st.lists(EVENT, max_size=2)
)
def test_f1_against_verdicts(system, denied, unsure, stretches):
    truth, estimate, points = system
    denied.append(("s", 0, 1, truth[0][3]))  # Stretches are of other recordings, so this is alone.
    reviewed = {name: [e[1:3] for e in stretches if e[0] == name != "s"] for name in NAMES}
    verdicts = ["yes"] * len(truth) + ["no"] * len(denied) + ["unsure"] * len(unsure)
    reference = Events.from_rows(truth + denied + unsure, DURATIONS)
    reference = replace(reference, extra={"verdict": verdicts}, reviewed=reviewed)

    def by_overlap(found, label):
        is_known = partial(slow.is_known, answered=truth + denied, reviewed=reviewed, unsure=[])
        return slow.overlaps(truth, found, label, Fraction(3, 10), unsure, is_known)

    def by_intersection(found, label):
        hits, alarms, present = slow.intersections(truth, found, label, 0.5, 0.5)
        return (
            hits,
            sum(slow.is_known(a, truth + denied, reviewed, unsure) for a in alarms),
            present,
        )

    forms = ["_optimal"] if isinstance(estimate, OperatingPoints) else ["_optimal", ""]
    for family, count in (("iou", by_overlap), ("intersection", by_intersection)):
        metrics = [f"{family}_f1{form}" for form in forms]
        result = earmark.evaluate(reference, estimate, metrics=metrics, threshold=0.5)
        for label in labels_of(truth):
            each = [slow.f1(*count(found, label)) for found in points]
            assert result[metrics[0]].per_label[label] == pytest.approx(max(each))
            if "" in forms:
                fixed = each[THRESHOLDS.index(0.5)]
                assert result[metrics[1]].per_label[label] == pytest.approx(fixed)


@given(
    systems().filter(lambda s: not isinstance(s[1], OperatingPoints)),
    st.integers(1, 5),
    st.sampled_from([0.1, 0.37, 1]),
)
def test_mpauc(system, length, most):
    truth, estimate, points = system
    result = evaluate(truth, estimate, metrics="mpauc", segment=length, max_fpr=most)
    total = len(NAMES) * -(-FRAMES // length)
    expected = [
        slow.partial_auc(truth, points, label, length, total, most) for label in labels_of(truth)
    ]
    assert per_label(result["mpauc"]) == pytest.approx(expected, nan_ok=True)


@settings(max_examples=25)
@given(systems())
def test_python_runs_the_loops_as_numba_does(system):
    truth, estimate, _ = system
    metrics = "psds1,psds2,event_f1_optimal"
    if not isinstance(estimate, OperatingPoints):
        metrics += ",mpauc,event_er"
    results = []
    for steps in (0, np.inf):
        earmark.metrics._python_steps_left = steps
        results.append(evaluate(truth, estimate, metrics=metrics, resamples=5, max_rate=900))
    assert results[0].to_dict() == results[1].to_dict()


def test_matching_is_optimal_unless_greedy_is_asked_for():
    truth = [("p", 1, 2, "a"), ("p", 2, 3.5, "a")]
    found = Events.from_rows([("p", 1, 3, "a"), ("p", 1.5, 2, "a")])
    options = {"metrics": "event_f1", "collar": 1}
    assert evaluate(truth, found, **options)["event_f1"].value == 1
    assert evaluate(truth, found, **options, matching="greedy")["event_f1"].value == 0.5


def test_substitutions_deletions_and_insertions():
    truth = [("p", 0, 1, "a"), ("p", 2, 3, "b"), ("p", 4, 5, "a"), ("p", 6, 7, "a")]
    found = Events.from_rows([("p", 0, 1, "a"), ("p", 2, 3, "a"), ("q", 4, 5, "b")])
    for metric in evaluate(truth, found, metrics="event_er,segment_er,onset_er").values():
        parts = [metric.details[key] for key in ("substitutions", "deletions", "insertions")]
        assert (metric.value, parts) == (1, [0.25, 0.5, 0.25])


def test_a_collar_is_exact_at_the_end_of_a_day():
    truth = Events.from_rows([("a", 86399.1, 86399.6, "x")])
    for shift, expected in ((0.2, 1), (0.200001, 0)):
        found = Events.from_rows([("a", 86399.1 + shift, 86399.6, "x")])
        assert earmark.evaluate(truth, found, metrics="event_f1")["event_f1"].value == expected


@pytest.mark.parametrize("tool", ["sed_scores_eval", "sed_eval", "psds_eval"])
def test_other_tools_answers_on_seeded_inputs(tool):
    truth, scores = outside.make_inputs()

    def detections(threshold):
        return Events.from_rows(outside.detections(scores, threshold), outside.DURATIONS)

    estimates = {
        "sed_scores_eval": {
            clip: Scores(values, outside.LABELS, hop=outside.HOP) for clip, values in scores.items()
        },
        "sed_eval": detections(0.5),
        "psds_eval": OperatingPoints([detections(threshold) for threshold in outside.THRESHOLDS]),
    }
    expected = json.loads(outside.ANSWERS.read_text())[tool]
    reference = Events.from_rows(truth, outside.DURATIONS)
    result = earmark.evaluate(reference, estimates[tool], metrics=list(expected))
    values = {name: metric.value for name, metric in result.items()}
    assert values == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "key", ["desed_distinct", "desed_ties", "dcase2023_20_clips", "desed_events", "tut2017_events"]
)
def test_expected_values(shared, desed, key):
    folder = shared / "metrics"
    clips, street = folder / "dcase2023_scores", folder / "tut2017/street_fold1"
    reference, estimate, durations = {
        "desed_distinct": (desed["reference"], desed["distinct"], desed["durations"]),
        "desed_ties": (desed["reference"], desed["ties"], desed["durations"]),
        "dcase2023_20_clips": (
            clips / "ground_truth.tsv",
            clips / "scores",
            clips / "audio_durations.tsv",
        ),
        "desed_events": (desed["reference"], folder / "desed/predictions.csv", desed["durations"]),
        "tut2017_events": (f"{street}_reference.txt", f"{street}_detected.txt", None),
    }[key]
    expected = json.loads((folder / "expected.json").read_text())[key]
    by_label = expected.pop("psds1_per_label", None)
    result = earmark.evaluate(reference, estimate, durations=durations, metrics=list(expected))
    for name, value in expected.items():
        # sed_eval compares collars in floating point.
        loose = key == "desed_events" and name.startswith(("event_", "onset_"))
        assert result[name].value == pytest.approx(value, abs=1e-3 if loose else 1e-6), name
    assert by_label is None or result["psds1"].per_label == pytest.approx(by_label, abs=1e-6)


def test_the_published_psds_of_ten_operating_points(shared):
    folder = shared / "metrics/dcase2019_operating_points"
    options = {"durations": folder / "dcase2019t4_meta.csv", "dtc": 0.5, "gtc": 0.5, "alpha_st": 0}
    result = earmark.evaluate(folder / "dcase2019t4_gt.csv", folder, **options)
    assert result["psds1"].value == pytest.approx(0.40867, abs=5e-6)


def test_a_job_too_large_for_memory_gives_the_same_figures(monkeypatch):
    from helpers import simulated_system

    truth, scores, _ = simulated_system(0)
    options = {"metrics": "psds2,mpauc,event_f1_optimal,event_er", "resamples": 20, "max_rate": 900}
    expected = earmark.evaluate(truth, scores, **options).to_dict()["metrics"]
    monkeypatch.setattr(curves, "IN_MEMORY", 100)
    monkeypatch.setattr(trees, "KEPT_VALUES", 100)
    monkeypatch.setattr(trees, "BATCH_VALUES", 50)
    monkeypatch.setattr(curves, "_STEPS_AT_A_TIME", 100)
    for name, metric in earmark.evaluate(truth, scores, **options).items():
        assert [metric.value, metric.low, metric.high] == pytest.approx(
            [expected[name][k] for k in ("value", "low", "high")]
        )


@given(st.integers(0, 1000), st.integers(1, 3), st.sampled_from([10, 100, 400]), st.integers(2, 9))
def test_pruning_long_recordings_changes_no_figure(seed, count, rate, digits):
    rng = np.random.default_rng(seed)
    values = rng.random((count, 2000, 2))
    truth = []
    for r, column, first in np.ndindex(count, 2, 6):
        onset = first * 300 + int(rng.integers(200))
        values[r, onset : onset + 90, column] += rng.random()
        truth.append((f"r{r}", onset / 25, (onset + 90) / 25, "ab"[column]))
    scores = {f"r{r}": Scores(own.round(digits), "ab", hop=0.04) for r, own in enumerate(values)}
    options = {"metrics": "psds1,psds2", "max_rate": rate, "resamples": 9 if count > 1 else None}
    pruned = earmark.evaluate(Events.from_rows(truth), scores, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("earmark.metrics.curves.Pruning.apply", lambda self, batch: batch)
        whole = earmark.evaluate(Events.from_rows(truth), scores, **options)
    for name, metric in pruned.items():
        assert per_label(metric) == pytest.approx(per_label(whole[name]))
        assert (metric.low, metric.high) == pytest.approx((whole[name].low, whole[name].high))
