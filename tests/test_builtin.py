import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import RATE

import earmark
from earmark.audio import read_audio
from earmark.detection.published import BUILTIN


def test_the_example(builtin, example):
    found = {event.label: (event.onset, event.offset) for event in builtin.detect(example)}
    assert list(found) == ["speech", "crow", "clock_alarm"]
    assert found["speech"] == pytest.approx((0.5, 3.3), abs=0.2)
    assert found["crow"] == pytest.approx((4.2, 5.25), abs=0.2)
    assert found["clock_alarm"] == pytest.approx((6.4, 9.3), abs=0.2)


def test_its_size_and_shape(builtin):
    assert sum(path.stat().st_size for path in BUILTIN.iterdir()) < 10e6
    assert len(builtin.labels) == 58
    assert builtin.manifest.frame_samples / builtin.manifest.sample_rate <= 0.04


@pytest.mark.parametrize("profile", ["offline", "live"])
@pytest.mark.parametrize("seconds", [0.05, 1, 65])
@pytest.mark.parametrize(("offset", "noise"), [(0, 0), (0, 1e-4), (0, 1e-3), (0.5, 0), (-1, 1e-3)])
def test_no_event_in_silence_faint_noise_or_an_offset(profile, seconds, offset, noise):
    sound = offset + noise * np.random.default_rng(0).standard_normal(round(seconds * RATE))
    model = earmark.load_model(profile=profile)
    assert len(model.detect(sound, RATE)) == 0
    assert model.score(sound, RATE).values.max() < 0.5


def test_no_event_in_faint_noise_with_notches(builtin):
    hiss = np.random.default_rng(1).normal(0, 0.002, 50 * RATE)
    assert len(builtin.detect(np.convolve(hiss, np.ones(8) / 8, "same"), RATE)) == 0


def test_nan_samples_give_no_nan_scores(builtin):
    with pytest.warns(earmark.EarmarkWarning):
        assert builtin.score(np.full(RATE, np.nan), RATE).values.max() < 0.5


@pytest.mark.parametrize(
    ("lead", "hop"), [(3, None), (3.013, None), (51.7, None), (55.6, None), (55.6, 7.5), (53, 20)]
)
def test_events_move_with_the_audio_across_windows(builtin, example, lead, hop):
    sound = read_audio(example, RATE)
    quiet = np.random.default_rng(0).normal(0, 0.0005, round(lead * RATE))
    before = builtin.detect(sound, RATE)
    after = builtin.using(hop=hop).detect(np.concatenate([quiet, sound]), RATE)
    assert list(after.label) == list(before.label)
    assert after.onset == pytest.approx(before.onset + lead, abs=0.2)
    assert after.offset == pytest.approx(before.offset + lead, abs=0.2)


def test_an_event_in_the_last_second(builtin, example):
    sound = read_audio(example, RATE)
    whole = next(e for e in builtin.detect(sound, RATE) if e.label == "crow")
    cut = builtin.detect(sound[: round(5.3 * RATE)], RATE)[-1]
    assert cut.label == "crow"
    assert cut[1:3] == pytest.approx(whole[1:3], abs=0.2)


def test_a_clip_scores_the_same_alone_and_in_a_batch(builtin, example, tmp_path):
    sound = read_audio(example, RATE)
    batch = builtin.runtime(np.stack([sound, np.ones_like(sound), sound[::-1]]))
    assert batch[0] == pytest.approx(builtin.runtime(sound[None])[0], abs=1e-4)
    for name in "abc":
        shutil.copy(example, tmp_path / f"{name}.flac")
    alone = [event[1:] for event in builtin.detect(example)]
    assert [event[1:] for event in builtin.detect(tmp_path)] == alone * 3


def test_its_pytorch_weights_match_its_graph(builtin, example):
    in_torch = earmark.load_model(runtime="torch")
    assert in_torch.score(example).values == pytest.approx(builtin.score(example).values, abs=1e-3)


def test_detection_loads_no_heavy_library_and_sends_no_telemetry(example):
    program = (
        "import os, sys; os.environ.pop('ORT_DISABLE_TELEMETRY', None); import earmark.cli;"
        f"earmark.detect({str(example)!r});"
        "assert not {'torch', 'numba', 'pandas', 'matplotlib'} & set(sys.modules);"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_its_quality_on_the_test_scenes(builtin, shared):
    folder = shared / "audio/scenes"
    scores = {path.name: builtin.score(path) for path in (folder / "audio").iterdir()}
    result = earmark.evaluate(folder / "events.tsv", scores, metrics="mpauc,psds1_macro")
    assert result["mpauc"].value >= 0.79
    assert result["psds1_macro"].value >= 0.35


def test_its_live_graphs_are_those_of_its_weights(example):
    sliding = earmark.load_model(profile="live").score(example)
    whole = earmark.load_model(profile="live", runtime="torch").score(example)
    assert sliding.values == pytest.approx(whole.values, abs=0.02)
