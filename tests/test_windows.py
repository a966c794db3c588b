import tracemalloc

import numpy as np
import pytest
from helpers import RATE, bursts, loudness_model, times
from hypothesis import given
from hypothesis import strategies as st

from earmark import EarmarkError
from earmark.audio import AudioStream, Block
from earmark.detection.windows import stitch, windows


@given(st.data(), st.integers(1, 12), st.integers(1, 60), st.sampled_from([0, 0.3, 1]))
def test_streamed_stitching_equals_the_obvious_way(data, length, count, floor):
    hop = data.draw(st.integers(1, length))
    mode = data.draw(st.sampled_from(["mean", "max"]))
    past_end = data.draw(st.booleans())
    cuts = sorted(data.draw(st.lists(st.integers(0, count), max_size=5)))
    samples = np.random.default_rng(count).normal(size=count)

    def network(window):  # It depends on the whole window, and on the place in it.
        return (window + window.sum() + np.arange(length))[:, None]

    opinions = [[] for _ in range(count + length)]
    for start in range(0, count if past_end else max(1, count - length + hop), hop):
        logits = network(np.pad(samples, (0, length))[start : start + length])
        for k in range(length):
            triangle = 1 - abs(2 * k / max(1, length - 1) - 1)
            opinions[start + k].append((logits[k, 0], max(1e-6, floor + (1 - floor) * triangle)))
    expected = [
        max(own)[0]
        if mode == "max"
        else np.average([v for v, _ in own], weights=[w for _, w in own])
        for own in opinions[:count]
    ]
    cut = windows(np.split(samples, cuts), length, hop, None, past_end)
    found = np.concatenate(
        [part for part, _ in stitch(map(network, cut), length, hop, mode, floor)]
    )
    assert found[:count, 0] == pytest.approx(expected)


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("hop", [0.001, 1, 2.5, 5, 7.5, 10])
def test_events_across_edges_and_at_the_end_are_found_once_and_whole(variable, mode, hop):
    spans = [(0, 0.4), (4.8, 5.2), (9.6, 10.4), (14, 21), (22.6, 23.21)]
    model = loudness_model(variable=variable, floor=0).using(hop=hop, stitch=mode)
    sound = bursts(23.21, spans)
    expected = [*spans[:-1], (22.6, 23.2)]
    found = times(model.detect(sound[: round(23.2 * RATE)], RATE))
    assert found == expected
    later = model.detect(np.pad(sound[: round(23.2 * RATE)], (3 * RATE, 0)), RATE)
    assert np.array(times(later)) == pytest.approx(np.array(expected) + 3, abs=1e-9)


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("count", [1, 800, 159999, 160000, 160001, 441001])
def test_scores_span_exactly_the_recording(variable, rate, count):
    scores = loudness_model(variable=variable).score(np.full(count, 0.5), rate)
    assert scores.edges[0] == 0
    assert count / rate - 1e-6 <= scores.duration <= count / rate
    assert np.diff(scores.edges)[:-1] == pytest.approx(0.04)


def test_a_first_frame_offset_is_refused_and_not_ignored():
    manifest = loudness_model().manifest
    assert manifest.changed(first_frame_offset=0) == manifest  # As earlier releases wrote it.
    with pytest.raises(EarmarkError, match="first_frame_offset"):
        manifest.changed(first_frame_offset=-320)


def test_a_day_is_exact_to_the_sample_in_flat_memory():
    rate, frame = 1000, 40
    quiet = np.zeros(60 * rate, np.float32)

    def minutes():
        yield from (Block(quiet, rate) for _ in range(24 * 60 - 1))
        yield Block(np.append(quiet[:-400], np.ones(403, np.float32)), rate)

    model = loudness_model(60, 50, variable=True, rate=rate, frame=frame)
    tracemalloc.start()
    events = model.detect(AudioStream(minutes(), "day"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert times(events) == [(86399.6, 86400.003)]
    assert peak < 40e6  # The samples alone are 345 MB.


@pytest.mark.parametrize("frame_samples", [320, 630, 1280])
def test_a_frame_length_that_is_not_the_networks_is_refused(frame_samples):
    model = loudness_model(variable=True)
    model.manifest = model.manifest.changed(frame_samples=frame_samples)
    with pytest.raises(EarmarkError, match=f"frame_samples is {frame_samples}"):
        model.detect(bursts(10, [(4, 5)]), 16000)
