import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import RATE, rows, write, write_audio

import earmark
from earmark.audio import read_audio
from earmark.detection.published import BUILTIN
from earmark.names import find_recordings, output_stems


@pytest.fixture
def sound(example):
    return read_audio(example, RATE)


def listing(folder):
    return sorted(
        p.relative_to(folder).as_posix() for p in Path(folder).rglob("[!.]*") if p.is_file()
    )


def test_a_pipe_gets_the_dcase_table(cli, example):
    write_audio("quiet.wav", np.zeros(RATE))
    status, out, err = cli("detect", example, "quiet.wav")
    lines = [line.split("\t") for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert lines[0] == ["filename", "onset", "offset", "event_label", "confidence"]
    assert lines[-1] == ["quiet.wav", "", "", "", ""]
    assert [(n, float(a), float(b), label) for n, a, b, label, _ in lines[1:-1]] == rows(
        earmark.detect(example)
    )
    assert all(len(line[1].split(".")[1]) == 3 for line in lines[1:-1])


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_table_and_a_bar(example, tmp_path):
    shutil.copy(example, tmp_path / "[red]\x1b[2Ja.flac")
    leader, follower = os.openpty()
    command = [sys.executable, "-m", "earmark", "detect", tmp_path]
    subprocess.run(
        command, stdout=follower, stderr=follower, check=True, env=os.environ | {"TERM": "xterm"}
    )
    text = os.read(leader, 1 << 16).decode()
    assert "Listening" in text and "speech" in text and "\t" not in text
    assert r"[red]\x1b[2Ja.flac" in text
    subprocess.run([*command, "-o", tmp_path / "e.tsv"], stderr=follower, check=True)
    assert "Wrote 3 event(s) of 1 recording(s)" in os.read(leader, 1 << 16).decode()


@pytest.mark.parametrize(
    "name", ["e.tsv", "e.CSV", "e.json", "e.txt", "e.selections.txt", "e.label-studio.json"]
)
def test_the_files_name_chooses_the_format(cli, example, name):
    assert cli("detect", example, "-o", name) == (0, "", "")
    assert [row[1:] for row in rows(earmark.read_events(name))] == [
        r[1:] for r in rows(earmark.detect(example))
    ]


def test_bad_files_are_listed_and_the_rest_done(cli, sound):
    write_audio("in/good.WAV", sound)
    write("in/empty.wav", "")
    write("in/text.mp3", "not audio at all")
    write("in/notes.txt", "left alone")
    write("in/._good.WAV", "macOS leaves these")
    Path("in/cut.wav").write_bytes(Path("in/good.WAV").read_bytes()[:50000])
    status, _, err = cli("detect", "in", "missing.wav", "-o", "out/", "--scores", "scores")
    assert status == 1
    assert all(
        name in err for name in ("empty.wav", "text.mp3", "cut.wav", "missing.wav", "3 of 5")
    )
    assert listing("out") == listing("scores") == ["cut.tsv", "good.tsv"]
    assert not list(Path().rglob("*.part"))


def test_no_output_overwrites_another(cli, sound):
    for name in ("in/a.wav", "in/a.flac", "in/x/a.wav", "in/y/a.wav", "in/b.1.WAV"):
        write_audio(name, sound)
    assert (
        cli("detect", "in", "-o", "out", "--format", "audacity", "--scores", "scores").status == 0
    )
    assert listing("out") == ["a.flac.txt", "a.wav.txt", "b.1.txt", "x/a.txt", "y/a.txt"]
    assert sorted(earmark.read_scores("scores")) == ["a.flac", "a.wav", "b.1", "x/a", "y/a"]


def test_names_keep_as_much_path_as_tells_them_apart(tmp_path):
    for name in ("p/x/a.wav", "q/x/a.wav", "q/x/b.wav"):
        write(tmp_path / name, "")
    given = [tmp_path / "p/x", tmp_path / "q/x", tmp_path / "q/x/b.wav"]
    assert list(find_recordings(given)) == ["p/x/a.wav", "q/x/a.wav", "b.wav"]
    stems = output_stems(["A.wav", "a.wav", "a.wav.flac", "../up.wav", "/root.wav"])
    assert len({stem.lower() for stem in stems.values()}) == 5
    assert (stems["../up.wav"], stems["/root.wav"]) == ("up", "root")


def test_a_users_own_labels_are_never_replaced(cli, sound):
    write_audio("in/a.wav", sound)
    command = ("detect", "in", "-o", "in", "--format", "audacity")
    assert cli(*command).status == cli(*command, "--threshold", "0.9").status == 0
    write("in/a.txt", "1\t2\tcorrected\n")
    status, _, err = cli(*command)
    assert status == 2 and "a.txt" in err
    assert Path("in/a.txt").read_text() == "1\t2\tcorrected\n"


def test_a_score_folder_holds_only_scores_and_replaces_only_scores(cli, example):
    assert (
        cli("detect", example, "--scores", "s").status
        == cli("detect", example, "--scores", "s").status
        == 0
    )
    assert [path.name for path in Path("s").iterdir()] == ["example.tsv"]
    write("s/example.tsv", "onset\toffset\tevent_label\n1\t2\t7\n")
    assert "would replace" in cli("detect", example, "--scores", "s").err


def test_a_run_that_fails_keeps_the_earlier_result(cli):
    write("bad.wav", "no")
    write("e.tsv", "earlier")
    assert cli("detect", "bad.wav", "-o", "e.tsv", "--overwrite").status == 1
    assert Path("e.tsv").read_text() == "earlier"


def test_stored_scores_decode_to_the_same_events(cli, example, builtin):
    direct = cli("detect", example, "--scores", "s", "--format", "json").json["events"]
    stored = earmark.read_scores("s")["example"]
    assert stored.labels == builtin.labels
    assert stored.values == pytest.approx(builtin.score(example).values, rel=1e-6)
    again = cli("decode", "s", "--decoder", BUILTIN / "decoder-offline.json", "--format", "json")
    assert [(e["onset"], e["offset"], e["event_label"]) for e in again.json["events"]] == [
        (e["onset"], e["offset"], e["event_label"]) for e in direct
    ]


def test_labels_and_threshold(cli, example):
    found = cli("detect", example, "--labels", "Crow, sea waves", "--format", "json").json
    assert found["labels"] == ["crow", "sea_waves"]
    assert [event["event_label"] for event in found["events"]] == ["crow"]
    assert len(earmark.detect(example, threshold=1)) == 0
    for profile in ("offline", "live"):
        boxes = earmark.load_model(profile=profile).using(threshold=0).detect(example)
        assert len(set(boxes.label)) == 58 and boxes.confidence.min() < 0.01
        assert list(boxes.onset) == sorted(boxes.onset)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--labels", "dgo"], "'dog'"),
        (["--model", "nothing"], "no model"),
        (["--hop", "199"], "must not exceed"),
        (["--hop", "nan"], "hop"),
        (["--threshold", "50"], "from 0 to 1"),
        (["--format", "xml"], "no format"),
        (["-o", "x.xlsx"], "implies no format"),
        (["-o", "b.wav", "--format", "tsv"], "would replace"),
        (["b.wav", "--format", "audacity"], "one recording"),
        (["-o", "d/", "--scores", "d"], "two folders"),
        (["--device", "abacus"], "abacus"),
    ],
)
def test_a_wrong_call_gets_one_message(cli, example, arguments, message):
    write_audio("b.wav", np.zeros(100))
    status, out, err = cli("detect", example, *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_damaged_and_newer_model_folders(cli, example):
    shutil.copytree(BUILTIN, "m")
    manifest = json.loads(Path("m/model.json").read_text())
    for change, message in [({"format_version": 2}, "Upgrade"), ({"labels": ["a"]}, "58 outputs")]:
        write("m/model.json", json.dumps(manifest | change))
        assert message in cli("detect", example, "--model", "m").err
    write("m/weights.safetensors", "")
    assert "cannot be loaded" in cli("detect", example, "--model", "m").err
