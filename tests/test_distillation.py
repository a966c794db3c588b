"""Teachers, rounds of distillation, and a second stage."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import RATE, lines, tones, write, write_audio
from test_training import PITCH, TRAIN, assert_it_is_safe_to_share, assert_it_learned, data  # noqa: F401

import earmark
from earmark.training.split import DataModule

pytestmark = pytest.mark.usefixtures("data")


def recipe_of(folder):
    return json.loads(Path(folder, "model.json").read_text())["provenance"]["recipe"]


def test_a_student_learns_from_its_teacher_what_its_labels_lack(cli, monkeypatch):
    assert cli(*TRAIN, "-o", "teacher").status == 0
    table = [("filename", "onset", "offset", "event_label")]
    for index in range(10):  # Nobody listened for the high tone in these.
        sound, events = tones(100 + index, PITCH, share=1)
        write_audio(f"more/{index}.wav", sound)
        table += [(f"{index}.wav", *event) for event in events if event[2] == "low"]
    write("more/events.tsv", lines(table))
    modules, distil = [], DataModule.distil
    monkeypatch.setattr(
        DataModule, "distil", lambda *both: (modules.append(both[0]), distil(*both))
    )
    settings = {"labels": list(PITCH), "teachers": ["teacher"]}
    assert_it_learned(earmark.train("more", "student", recipe="tiny.toml", settings=settings))

    labelled, taught = modules[0].samplers
    assert labelled.share == taught.share
    heard = {segment.recording for segment in taught.dataset.segments}
    held = {segment.recording for _, segment in modules[0].validation_sets[0].segments}
    assert held and not heard & held
    assert len(earmark.detect(np.zeros(RATE), RATE, model="student")) == 0


def test_each_round_has_the_last_ones_second_stages_as_teachers(cli):
    plan = "experiment={runs=2, rounds=1, second_stage={loop={steps=3, learning_rate=0.001}}}"
    command = (*TRAIN, "-o", "out", "--set", plan, "--set", "loop.steps=60", "--json")
    status, out, err = cli(*command)
    assert status == 0 and list(json.loads(out)["models"]) == ["out/run-1", "out/run-2"]
    assert err.count("Trained for 60 steps") == err.count("Trained for 3 steps") == 4
    assert err.count("The teachers are labelling") == 2
    assert len(recipe_of("out/round-1/first-stage/run-2")["teachers"]) == 2
    assert not recipe_of("out/round-0/first-stage/run-2")["teachers"]
    assert_it_learned("out/run-2")  # Three steps would not do that from nothing.
    for folder in ("out/run-1", "out/round-1/first-stage/run-1"):
        assert_it_is_safe_to_share(folder)
    assert "Trained for" not in cli(*command).err


def test_teachers_must_know_some_of_the_labels(cli):
    status, _, err = cli(*TRAIN, "-o", "model", "--set", 'teachers=["builtin"]')
    assert status == 2 and "Teachers need labels" in err and not Path("model").exists()
