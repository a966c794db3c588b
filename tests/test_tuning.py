import shutil

import numpy as np
import pytest
from helpers import simulated_system, write_scores

import earmark
from earmark import Decoder, Events, Scores
from earmark.detection.published import BUILTIN

TRUTH, SCORES, DURATIONS = simulated_system(0, count=20)


def subset(truth, names):
    return truth.select(np.isin(truth.recording, names), {n: truth.durations[n] for n in names})


def output_of(decoder, scores, metric):
    if metric.endswith(("_f1", "_er", "_f1_macro")):
        return decoder.decode(scores)
    return {name: decoder.process(own) for name, own in scores.items()}


@pytest.mark.parametrize("sharing", ["shared", "per-class"])
@pytest.mark.parametrize(
    ("metric", "grid"),
    [
        ("psds1", "wide"),
        ("psds2", "standard"),
        ("mpauc", "median"),
        ("event_f1", "standard"),
        ("onset_f1_optimal", "median"),
        ("segment_er", "median"),
        ("tagging_f1", "standard"),
    ],
)
def test_the_in_sample_figure_is_what_the_decoder_scores(metric, grid, sharing):
    tuning = earmark.tune(TRUTH, SCORES, metric=metric, grid=grid, sharing=sharing, folds=2)
    scored = earmark.evaluate(TRUTH, output_of(tuning.decoder, SCORES, metric), metrics=metric)
    assert tuning.in_sample == pytest.approx(scored[metric].value)
    raw = earmark.evaluate(TRUTH, SCORES, metrics=metric)[metric].value
    assert tuning.in_sample < raw if metric.endswith("_er") else tuning.in_sample > raw
    shapes = {rule.changed(threshold=1) for rule in tuning.decoder.labels.values()}
    assert sharing == "per-class" or len(shapes) == 1


@pytest.mark.parametrize(("metric", "options"), [("psds1", {}), ("event_f1", {"false_alarms": 40})])
def test_cross_validation_equals_tuning_without_each_fold_and_pooling(metric, options):
    names = list(SCORES)
    options = options | {"metric": metric, "grid": "standard", "sharing": "per-class"}
    metadata = {"filename": names, "home": [index % 2 for index in range(len(names))]}
    tuning = earmark.tune(TRUTH, SCORES, metadata=metadata, group="home", **options)
    outputs = []
    for fitted, held in ((names[::2], names[1::2]), (names[1::2], names[::2])):
        decoder = earmark.tune(subset(TRUTH, fitted), SCORES, **options).decoder
        outputs.append(output_of(decoder, {name: SCORES[name] for name in held}, metric))
    pooled = outputs[0] | outputs[1] if metric == "psds1" else Events.concatenate(outputs)
    assert tuning.cross_validated == pytest.approx(
        earmark.evaluate(TRUTH, pooled, metrics=metric)[metric].value
    )


def test_cross_validation_chooses_the_sharing():
    tuning = earmark.tune(TRUTH, SCORES, grid="standard")
    assert tuning.cross_validated == max(own["cross_validated"] for own in tuning.figures.values())
    alone = earmark.tune(subset(TRUTH, [TRUTH.recording[0]]), SCORES, grid="standard")
    assert (alone.sharing, alone.cross_validated) == ("shared", None)


@pytest.mark.parametrize("allowed", [0, 40, 200])
def test_thresholds_keep_to_a_rate_of_false_alarms(allowed):
    tuning = earmark.tune(TRUTH, SCORES, metric="event_f1", grid="standard", false_alarms=allowed)
    scored = earmark.evaluate(TRUTH, tuning.decoder.decode(SCORES), metrics="event_f1")["event_f1"]
    for label, details in scored.label_details.items():
        rate = details["false_alarms"] * 18  # There are 200 s.
        assert allowed - 18 < rate <= allowed and rate == pytest.approx(tuning.false_alarms[label])


def test_logits_are_tuned_without_boxes():
    logits = {name: Scores(9 * own.values - 6, own.labels, hop=0.1) for name, own in SCORES.items()}
    tuning = earmark.tune(TRUTH, logits, metric="intersection_f1")
    assert {rule.method for rule in tuning.decoder.labels.values()} == {"median"}
    assert tuning.in_sample > 0.9


@pytest.mark.parametrize(
    ("grid", "profile", "method"),
    [("standard", "offline", "boxes"), ("live", "live", "hysteresis")],
)
def test_the_command_tunes_a_model_folder_and_keeps_its_other_rules(cli, grid, profile, method):
    truth, scores, _ = simulated_system(0, count=10, labels=("Dog", "cat"))
    truth.write("ref.tsv")
    write_scores("scores", scores)
    shutil.copytree(BUILTIN, "model")
    before = Decoder(labels=dict.fromkeys(("dog", "crow"), earmark.Rule(threshold=0.123)))
    before.save(f"model/decoder-{profile}.json")
    status, out, _ = cli("tune", "ref.tsv", "scores", "--grid", grid, "-o", "model")
    assert status == 0 and "cross-validated" in out
    printed = cli("tune", "ref.tsv", "scores", "--grid", grid, "-o", "d.json", "--json").json
    assert Decoder.load("d.json") == Decoder(**printed["decoder"])
    after = earmark.load_model("model", profile=profile).decoder
    assert after.labels["dog"] == Decoder.load("d.json").labels["Dog"] != before.labels["dog"]
    assert after.labels["dog"].method == method and after.labels["crow"] == before.labels["crow"]
    assert cli("tune", "ref.tsv", "scores", "-o", "ref.tsv").status == 2
    assert "frame scores" in cli("tune", "ref.tsv", "ref.tsv", "-o", "d.json").err


def test_the_default_search_on_desed(desed):
    tuning = earmark.tune(desed["reference"], desed["distinct"], durations=desed["durations"])
    assert tuning.cross_validated >= 0.370


def test_a_rate_of_false_alarms_holds_on_the_other_half_of_desed(desed):
    truth, scores = earmark.read_events(desed["reference"]), earmark.read_scores(desed["distinct"])
    names = np.random.default_rng(0).permutation(truth.recordings).tolist()
    halves = subset(truth, names[::2]), subset(truth, names[1::2])
    options = {"false_alarms": 50, "grid": "standard", "sharing": "per-class", "folds": 2}
    for fitted, held in (halves, halves[::-1]):
        unseen = {name: scores[name.removesuffix(".wav")] for name in held.recordings}
        found = earmark.tune(fitted, scores, **options).decoder.decode(unseen)
        (f1,) = earmark.evaluate(held, found, metrics="intersection_f1", dtc=0.7, gtc=0.7).values()
        class_hours = len(held.labels) * sum(clip.duration for clip in unseen.values()) / 3600
        assert f1.details["false_alarms"] / class_hours == pytest.approx(50, rel=0.2)


@pytest.mark.parametrize(("allowed", "is_noted"), [(5, True), (18, False)])
def test_a_rate_that_the_audio_is_too_short_to_show_gets_a_note(allowed, is_noted):
    notes = earmark.tune(TRUTH, SCORES, grid="median", false_alarms=allowed).notes
    assert any("already 18 an hour" in note for note in notes) == is_noted


@pytest.mark.parametrize("grid", ["wide", "median", "live"])
def test_the_boxes_of_short_events_fit_them_whatever_rule_is_chosen(grid):
    rng, scores, rows = np.random.default_rng(0), {}, []
    for name in "abcd":
        centres = np.arange(100, 1950, 100) + rng.integers(20, size=19)
        rows += [(name, (centre - 4) / 100, (centre + 4) / 100, "chirp") for centre in centres]
        distance = np.abs(np.arange(2000)[:, None] + 0.5 - centres).min(axis=1, keepdims=True)
        scores[name] = Scores(1 / (1 + np.exp(distance - 4)), ["chirp"], hop=0.01)
    truth = earmark.Events.from_rows(rows)

    def psds(decoder):
        boxes = decoder.with_threshold(0).decode(scores)
        return earmark.evaluate(truth, boxes, metrics="psds1")["psds1"].value

    assert psds(earmark.tune(truth, scores, grid=grid).decoder) > 0.95 > 0.2 > psds(Decoder())
