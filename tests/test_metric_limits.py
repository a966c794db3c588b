"""The metrics on very long or very many events, and with a cache that cannot be trusted."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import slow_metrics as slow
from hypothesis import given
from hypothesis import strategies as st

import earmark
from earmark import EarmarkError, Events, Scores
from earmark.metrics import quickest
from earmark.metrics.criteria import NEVER, judge
from earmark.metrics.protocols import NAMES


def evaluate_in_little_memory(truth, estimate, **options):
    earmark.evaluate(truth, estimate, **options)  # Compiling takes memory of its own.
    tracemalloc.start()
    try:
        result = earmark.evaluate(truth, estimate, **options)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    return {name: metric.value for name, metric in result.items()}


@pytest.mark.parametrize(
    "estimate",
    [
        Events.from_rows([("a", 0, 6e7, "dog", 0.9)]),
        {"a": Scores([[0.9], [-np.inf]], ["dog"], edges=[0, 6e7, 1e8])},
    ],
)
def test_one_event_of_three_years(estimate):
    truth = Events.from_rows([("a", 0, 8e7, "dog")], {"a": 1e8})
    values = evaluate_in_little_memory(truth, estimate, metrics=NAMES)
    assert values["segment_f1"] == values["segment_f1_optimal"] == pytest.approx(12 / 14)
    assert values["segment_er"] == 0.25
    assert values["mpauc"] == pytest.approx(0.75 + 0.25 * 0.05)
    assert (values["psds1"], values["onset_f1"], values["event_f1"]) == (1, 1, 0)


def test_ten_thousand_overlapping_detections_of_an_hour():
    truth = Events.from_rows([("a", 0, 3600, "dog")], {"a": 20_000})
    found = Events.from_rows(("a", t, t + 3600, "dog", 1 - t / 30_000) for t in range(10_000))
    values = evaluate_in_little_memory(truth, found, metrics=NAMES)
    assert values["segment_f1"] == pytest.approx(2 * 3600 / (3600 + 13_599))
    assert values["event_f1"] == pytest.approx(2 / 10_001)
    assert values["segment_f1_optimal"] == values["mpauc"] == values["psds1"] == 1


def test_jobs_past_the_limits_are_refused():
    long = Events.from_rows([("a", 0, 1e8, "dog")])
    with pytest.raises(EarmarkError, match="use longer segments"):
        earmark.evaluate(long, long, metrics="segment_f1", segment=0.001)
    with pytest.raises(EarmarkError, match="--unit recording"):
        earmark.evaluate(long, long, metrics="segment_f1", interval="jackknife", unit="segment")
    crowd = Events.from_rows(("a", t / 1e5, 3600, "dog") for t in range(3000))
    with pytest.raises(EarmarkError, match="9,000,000 pairs"):
        earmark.evaluate(crowd, crowd, metrics="event_f1")


SPAN = st.builds(
    lambda onset, length: ("a", 2 * onset, 2 * (onset + length), "dog"),
    st.integers(0, 30),
    st.integers(1, 12),
)


@given(st.lists(SPAN, max_size=5), st.lists(st.tuples(SPAN, st.sampled_from([0, 0.3, 0.6, 1]))))
def test_verdicts_on_single_events(truth, boxes):
    truth = slow.merge(truth)
    right = [slow.covered(event, truth) >= 0.5 for event, _ in boxes]
    kept = [box for box, is_right in zip(boxes, right, strict=True) if is_right]
    needs = [NEVER] * len(truth)
    for threshold in sorted({level for _, level in kept}):
        found = slow.merge([event for event, level in kept if level >= threshold])
        for row, event in enumerate(truth):
            if slow.covered(event, found) >= 0.5:
                needs[row] = threshold
    verdicts = judge(
        np.array([event[1:3] for event in truth], int).reshape(-1, 2),
        np.array([event[1:3] for event, _ in boxes], int).reshape(-1, 2),
        np.array([level for _, level in boxes], float),
    )
    assert [own.tolist() for own in verdicts] == [right, needs]


def test_verdicts_on_one_reference_that_holds_twenty_thousand_detections():
    onset, confidence = np.arange(20_000) * 100, np.random.default_rng(0).random(20_000)
    detections = np.column_stack([onset, onset + 80])
    right, needs = judge(np.array([[0, 2_000_000]]), detections, confidence)
    assert right.all() and needs.tolist() == [np.sort(confidence)[-12_500]]


def test_evaluate_where_nothing_can_be_written(tmp_path):
    """Permissions do not stop root, so a plain file stands where each cache folder would be."""
    package = Path(earmark.__file__).parent
    shutil.copytree(package, tmp_path / "earmark", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "earmark/metrics/__pycache__").touch()
    (tmp_path / "home").touch()
    folders = ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "EARMARK_CACHE")
    starts = range(0, 200_000, 4)  # So many events that the loops are compiled.
    (tmp_path / "truth.txt").write_text("".join(f"{s}\t{s + 3}\tdog\n" for s in starts))
    (tmp_path / "found.txt").write_text("".join(f"{s}\t{s + 1}\tdog\n" for s in starts))
    command = "-m earmark evaluate truth.txt found.txt --metrics segment_f1 --json"
    done = subprocess.run(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        env=os.environ | dict.fromkeys(folders, str(tmp_path / "home")),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Compiling" in done.stderr, done.stderr
    assert json.loads(done.stdout)["metrics"]["segment_f1"]["value"] == 0.5


@pytest.fixture
def load_loop(tmp_path, monkeypatch):
    """Defines a compiled function afresh, as a new process would."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "loops.py").write_text("def twice(x):\n return 2 * x\n")
    monkeypatch.setattr("earmark.metrics._python_steps_left", 0)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "loops", sys)  # Numba looks the module up by its name.
    return lambda: quickest(runpy.run_path(tmp_path / "loops.py", run_name="loops")["twice"], 1)


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "crc"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:100] + bytes(400) + data[500:],
    ],
)
def test_a_damaged_cache_is_made_again(load_loop, tmp_path, suffix, damage):
    def written():
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob("__pycache__/*twice*")}

    assert load_loop()(2) == 4
    (file,) = tmp_path.glob(f"__pycache__/*.{suffix}")
    file.write_bytes(damaged := damage(file.read_bytes()))
    assert load_loop()(3) == 6
    repaired = written()
    assert file.read_bytes() != damaged and len(repaired) == 3
    assert load_loop()(4) == 8
    assert written() == repaired


def test_a_cache_that_cannot_be_saved_is_done_without(load_loop, tmp_path):
    twice = load_loop()
    assert twice(2) == 4
    shutil.rmtree(tmp_path / "__pycache__")
    (tmp_path / "__pycache__").touch()
    assert twice(0.25) == 0.5
