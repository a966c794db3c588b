"""From a user's folder to examples."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from helpers import RATE, bursts, lines, tones, write, write_audio, write_scores
from hypothesis import given
from hypothesis import strategies as st

import earmark
from earmark import EarmarkError, Scores
from earmark.audio import read_audio, read_excerpts
from earmark.networks.network import NetworkSettings
from earmark.training.dataset import LabelEncoder, make_batch
from earmark.training.discover import find_sources, fit_to_data, model_labels
from earmark.training.few_marks import are_few_marks
from earmark.training.recipe import Recipe
from earmark.training.split import DataModule

PITCH = {"low": 300, "high": 3000}
HEADER = ["filename", "onset", "offset", "event_label"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("earmark"), "propagate", True)
    caplog.set_level(logging.INFO, "earmark")


def prepared(folder="d", crop=4, **settings):
    recipe = Recipe.parse(settings, "test")
    sources = find_sources(recipe, Path(folder))
    encoder = LabelEncoder(model_labels(recipe, sources), RATE, 1600, crop * RATE)
    return DataModule(recipe, sources, encoder, Path(folder), Path(f"cache-{folder}"), 0)


def one(labels, count=1, labels_known=("cat", "dog"), **source):
    """Examples of a single recording of 4 s, in frames of 0.1 s."""
    write_audio("d/a.wav", bursts(4, [(0, 4)]))
    source |= {"labels": write("d/a.csv", labels).name} if labels else {}
    source = {"held_out": 0, "annotates": labels_known, **source}
    return make_batch(prepared(labels=["cat", "dog"], sources={"s": source}).samplers, count, [0])


def on(array):
    return np.flatnonzero(array).tolist()


def recordings(folder, count=8, **options):
    made = {f"r{i}": tones(i, PITCH, **options) for i in range(count)}
    for name, (sound, _) in made.items():
        write_audio(f"{folder}/{name}.wav", sound, options.get("rate", RATE))
    return {name: events for name, (_, events) in made.items()}


def test_strong_soft_and_weak_labels():
    batch = one("onset,offset,label,confidence\n1,1.3,dog,0.4\n1.2,1.4,dog,0.7\n")
    assert batch.frame_targets[0, 9:15, 1] == pytest.approx([0, 0.4, 0.4, 0.7, 0.7, 0])
    assert batch.known.all() and batch.clip_targets[0] == pytest.approx([0, 0.7])
    weak = one("filename,event_labels\na.wav,dog\n")
    assert not weak.known.any() and weak.clip_known.all() and weak.clip_targets.tolist() == [[0, 1]]
    spread = one("filename,event_labels\na.wav,dog\n", spread=True)
    assert spread.known.all() and (spread.frame_targets == [0, 1]).all()
    both = one("filename,onset,offset,label\na.wav,,,dog\na.wav,1,2,cat\n")
    assert (both.known == [1, 0]).all() and both.clip_targets.tolist() == [[1, 1]]


def test_events_that_touch_are_kept_apart():
    batch = one("onset,offset,label\n0,1,dog\n1,2,dog\n1.5,3,dog\n", separate=True)
    assert on(batch.frame_targets[0, :, 1]) == [*range(9), *range(11, 30)]


def test_partial_labels_leave_unmarked_time_unknown(caplog):
    batch = one("onset,offset,label\n1,2,dog\n", partial_labels=True)
    assert on(batch.known[0, :, 0]) == on(batch.frame_targets[0, :, 1]) == list(range(10, 20))
    assert on(batch.known[0, :, 1]) == list(range(7, 23))
    assert batch.clip_known.tolist() == [[0, 1]] and "taken as unknown" in caplog.text
    assert one("onset,offset,label\n1,2,dog\n").known.all() and "taken as absent" in caplog.text


def test_only_reviewed_time_is_negative():
    write("d/heard.tsv", lines([HEADER, ("a.wav", 0, 1, "heard")]))
    batch = one("onset,offset,label\n3,3.2,dog\n", reviewed="heard.tsv")
    assert on(batch.known[0, :, 0]) == list(range(10))
    assert on(batch.known[0, :, 1]) == [*range(10), 30, 31]


def test_verdicts_are_known_only_for_their_label_and_reviewed_time_for_all():
    rows = (
        "0,1,,reviewed\n0.5,0.7,cat,?\n1.5,1.6,cat,yes\n2,2.2,dog,no\n2.5,2.6,cat,?\n3,3.2,dog,y\n"
    )
    batch = one("onset,offset,label,verdict,confidence\n" + rows.replace("y\n", "y,0.2\n"))
    assert on(batch.known[0, :, 0]) == [0, 1, 2, 3, 4, 7, 8, 9, 15]
    assert on(batch.known[0, :, 1]) == [*range(10), 20, 21, 30, 31]
    assert on(batch.frame_targets[0, :, 1] == 1) == on(batch.frame_targets[0, :, 1]) == [30, 31]


@pytest.mark.parametrize(
    ("reviewed", "for_find"), [(0, True), (19, True), (20, False), (None, False)]
)
def test_a_network_needs_twenty_events_in_reviewed_time(reviewed, for_find):
    write_audio("d/a.wav", np.zeros(30 * RATE))
    rows = [("a.wav", t, t + 0.5, "dog", "yes") for t in range(30 if reviewed is not None else 3)]
    rows.append(("a.wav", *(("", "") if reviewed is None else (0, reviewed)), "", "reviewed"))
    write("d/verdicts.tsv", lines([[*HEADER, "verdict"], *rows]))
    assert are_few_marks(find_sources(Recipe.parse({}, "test"), Path("d"))) == for_find


def test_crops_go_where_the_verdicts_are():
    for name in "abc":
        write_audio(f"d/{name}.wav", np.zeros(60 * RATE))
    rows = [
        ("a.wav", 5, 6, "dog", "yes"),
        ("b.wav", 50, 51, "dog", "no"),
        ("c.wav", 1, 2, "dog", "?"),
    ]
    write("d/verdicts.tsv", lines([[*HEADER, "verdict"], *rows]))
    data = prepared()
    labelled, unlabelled = data.samplers
    assert [segment.recording for segment in unlabelled.dataset.segments] == ["c.wav"]
    batch = make_batch([labelled], 40, [0])
    assert batch.known.any(axis=(1, 2)).all() and not data.validation_sets
    assert 4 < (batch.frame_targets.max(axis=(1, 2)) == 0).sum() < 20


def test_a_mapping_keeps_the_greatest_confidence_and_masks_the_rest():
    table = "onset,offset,label,confidence\n0,1,bark,0.8\n0,1,yelp,0.3\n0,1,bell,1\n"
    batch = one(table, mapping={"bark": "dog", "yelp": "dog"}, labels_known=None)
    assert batch.frame_targets[0, 0] == pytest.approx([0, 0.8])
    assert (batch.known == [0, 1]).all() and batch.annotated.tolist() == [[False, True]]


def test_an_annotator_is_drawn_for_each_crop_or_once():
    table = "onset,offset,label,annotator\n0,1,dog,a\n2,3,dog,b\n"
    firsts = {
        s: {on(t[:, 1])[0] for t in one(table, 20, combine=s).frame_targets}
        for s in ("random-epoch", "random-fixed")
    }
    assert firsts["random-epoch"] == {0, 20} and len(firsts["random-fixed"]) == 1
    assert one(table).frame_targets.max() == 0.5


def test_another_models_scores_are_targets():
    write_scores("d/scores", {"a": Scores([[0.2, 1], [0.9, 1]], ["dog", "bell"], hop=1.5)})
    batch = one(None, scores="scores", labels_known=None)
    assert batch.frame_targets[0, [0, 14, 15, 29], 1] == pytest.approx([0.2, 0.2, 0.9, 0.9])
    assert on(batch.known[0, :, 1]) == list(range(30)) and not batch.known[..., 0].any()


def test_crops_of_a_long_recording_keep_their_labels_and_find_rare_events():
    write_audio("d/a.wav", bursts(700, [(400, 401)]))
    write("d/a.txt", "400\t401\tdog\n")
    shares = []
    for share in (0, 0.5):
        source = {"labels": "a.txt", "held_out": 0, "event_share": share}
        batch = make_batch(prepared(sources={"s": source}).samplers, 200, [0])
        loud = np.abs(batch.samples).reshape(200, 40, -1).mean(axis=2) / (1 / np.pi)
        assert np.abs(loud - batch.frame_targets[..., 0]).max() < 0.52
        shares.append(batch.clip_targets.mean())
    assert shares[0] < 0.05 and 0.4 < shares[1] < 0.6


def test_every_label_format_and_layout_gives_the_same_batches():
    for folder in ("table/audio", "audacity", "raven/sound", "parallel/audio"):
        events = recordings(folder)
    table = [(f"{name}.wav", *e) for name, own in events.items() for e in own or [("",) * 3]]
    write("table/events.tsv", lines([HEADER, *table]))
    write(
        "table/durations.tsv", lines([("filename", "duration"), *((f"{n}.wav", 4) for n in events)])
    )
    write("table/metadata.csv", "filename,site,weather\nr0.wav,pond,rain\n")
    write("table/notes.txt", "Recorded in the garden.\n")
    raven = ["Selection", "View", "Begin Time (s)", "End Time (s)", "Annotation"]
    for name, own in events.items():
        write(f"audacity/{name}.txt", lines(own[::-1]))
        write(f"parallel/labels/{name}.csv", lines([("Start", "End", "Class"), *own], ";"))
        selections = [(i, "Spectrogram 1", *event) for i, event in enumerate(own)]
        write(f"raven/sound/{name}.Table.1.selections.txt", lines([raven, *selections]))
    source = {"data": {"held_out_share": 0}}
    first, *others = (
        make_batch(prepared(data, 2, **source).samplers, 30, [0])
        for data in ("table", "audacity", "raven", "parallel")
    )
    for other in others:
        assert np.array_equal(first.samples, other.samples)
        assert (
            np.array_equal(first.frame_targets, other.frame_targets) and other.frame_targets.any()
        )


def test_an_empty_label_file_is_negative_and_none_is_unlabelled(caplog):
    recordings("d", 3)
    write("d/r0.txt", "1\t2\tdog\n")
    write("d/r1.csv", "onset,offset,label\n")
    write("d/durations.tsv", "filename\tduration\nr0.wav\t4\nr1.wav\t4\nr2.wav\t4\n")
    labelled, unlabelled = find_sources(Recipe(), Path("d"))
    assert (list(labelled.files), list(unlabelled.files)) == (["r0.wav", "r1.wav"], ["r2.wav"])
    assert unlabelled.events is None and "1 recording(s) have no labels" in caplog.text


def test_whole_recordings_are_held_out_with_every_class_on_both_sides():
    for name, own in recordings("d", 20).items():
        write(
            f"d/{name}.txt",
            lines(
                own
                + [(0, 1, "Rare")] * (name == "r3")
                + [(0, 1, "rare")] * (name == "r9")
                + [(0, 1, "once")] * (name == "r5")
            ),
        )
    data = prepared()
    kept, held = (
        data.samplers[0].dataset.segments,
        [segment for _, segment in data.validation_sets[0].segments],
    )
    # A third is held out, because fewer recordings would not have ten events.
    assert len(held) == 7 and len({segment.recording for segment in kept + held}) == 20
    labels = [set().union(*(segment.labels() for segment in own)) for own in (kept, held)]
    assert labels == [{"low", "high", "rare", "once"}, {"low", "high", "rare"}]


def test_one_long_recording_is_held_out_in_stretches(caplog):
    spans = [(t, t + 1) for t in range(1, 140, 3)]
    write_audio("d/a.wav", bursts(140, spans))
    write("d/a.txt", lines((*span, "dog") for span in spans))
    (held,) = prepared().validation_sets
    clip = held.clip(0)
    assert "too few recordings" in caplog.text
    assert len(held) == 3  # Two of the fourteen stretches would not have ten events.
    assert (
        np.mean(
            (clip.samples != 0)
            == (bursts(len(clip.samples) / RATE, [e[1:3] for e in clip.events]) != 0)
        )
        > 0.98
    )


def test_the_cache_is_capped_and_an_archive_is_sampled(caplog):
    for name, own in recordings("d", 40).items():
        if int(name[1:]) < 20:
            write(f"d/{name}.txt", lines(own + [(0, 1, "rare")] * (name == "r13")))
    write("d/broken.wav", "not audio")
    cap = 50 * 4 * RATE
    labelled, unlabelled = (
        sampler.dataset for sampler in prepared(cache_gigabytes=cap / 1e9).samplers
    )
    assert 0.7 * cap < Path("cache-d/samples").stat().st_size <= cap
    assert any("rare" in segment.labels() for segment in labelled.segments) and unlabelled.segments
    assert "unlabelled is sampled" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r7.wav", "broken", "r7.wav"),
        ("r1.txt", "1\t2\tdog\n3\t2\tdog\n", "r1.txt, line 2"),
        ("r1.txt", "1000\t2000\tdog\n", "lasts 4 s"),
        ("r1.txt", "1\t2\tdog\n2\t3\tDog\n", "spellings"),
        ("r1.txt", "1\t2\tdog\t55\n", "from 0 to 1"),
    ],
)
def test_broken_files_are_reported_before_training(name, text, message):
    for recording, own in recordings("d").items():
        write(f"d/{recording}.txt", lines(own))
    write(f"d/{name}", text)
    with pytest.raises(EarmarkError, match=message):
        prepared()


def test_folders_of_clips_are_classes_and_a_background_is_not():
    for folder in ("dog", "cat", "Background"):
        recordings(f"d/{folder}", 3)
    data = prepared()
    assert (
        data.encoder.labels == ("cat", "dog")
        and len(data.samplers[0].dataset.bank.backgrounds) == 3
    )
    recordings("e/audio", 2)
    with pytest.raises(EarmarkError, match="has no labels"):
        prepared("e")


@pytest.mark.parametrize(
    ("rate", "hertz", "length", "chosen"),
    [
        (48000, 3000, 1.0, (16000, 0.04)),
        (48000, 11000, 0.08, (32000, 0.02)),
        (250000, 45000, 0.01, (128000, 0.0025)),
        (16000, 150, 2.0, (2000, 0.04)),
        (16000, 2000, 20.0, (16000, 0.16)),
    ],
)
def test_the_rate_and_frames_suit_the_sounds(rate, hertz, length, chosen):
    seconds = max(3, 1.5 * length)
    rumble = bursts(seconds, [(0, seconds)], rate, 60) * (hertz > 1000)
    sound, events = tones(0, {"x": hertz}, seconds, rate, (length, length), 1)
    write_audio("d/a.wav", 0.1 * sound + rumble, rate)
    write("d/a.txt", lines(events))
    settings = fit_to_data(
        Recipe(), NetworkSettings(), 60, find_sources(Recipe(), Path("d")), False
    )
    network = Recipe.parse(settings, "test").network
    assert (network.sample_rate, network.frame_samples / network.sample_rate) == chosen
    assert settings["crop"] == pytest.approx(200 * chosen[1])
    boxes = Recipe.parse(settings, "test").validation.plain.with_threshold(0)
    assert boxes.labels["x"].length == pytest.approx(min(0.5, length / 2))


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    path = write_audio(tmp_path_factory.mktemp("a") / "a.wav", tones(0, PITCH, 30)[0])
    return path, read_audio(path, RATE)


@given(st.lists(st.tuples(st.integers(0, 500_000), st.integers(0, 300_000)), max_size=5))
def test_excerpts_equal_slices(long_file, spans):
    spans = sorted((first, first + size) for first, size in spans)
    for (first, stop), found in zip(spans, read_excerpts(long_file[0], RATE, spans), strict=True):
        assert np.array_equal(found, long_file[1][first:stop])


def test_a_model_from_the_first_release_gives_the_same_scores(example):
    stored = Path(__file__).parent / "stored"
    for profile, expected in json.loads((stored / "scores-1.json").read_text()).items():
        for runtime in ("onnx", "torch"):
            model = earmark.load_model(stored / "model-1", profile=profile, runtime=runtime)
            assert model.score(example).values[::40] == pytest.approx(np.array(expected), abs=1e-5)
