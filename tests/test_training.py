"""Whole runs."""

import json
import os
import platform
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RATE, bursts, lines, tones, write, write_audio
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import earmark
from earmark.detection.model import Profile
from earmark.detection.published import BUILTIN
from earmark.networks.export import load_network, save_network
from earmark.networks.importing import NETWORKS
from earmark.networks.network import Network, NetworkSettings
from earmark.networks.pretrained import AtstSettings
from earmark.recipes.experiments import load_recipe
from earmark.training.recipe import Recipe
from earmark.training.run import ENERGY_COLUMNS, earlier_kwh, metered
from earmark.training.validate import Exporter

PITCH = {"low": 300, "high": 3000}
TINY = """
scenes = { seconds = 2.0, events = [1, 2] }
loop = { steps = 120, batch = 8, learning_rate = 0.02 }
validation = { count = 12, scenes = { seconds = 5.0, events = [1, 2] } }
[network]
front_end = { bands = 16 }
architecture = { layers = [[8, 2, 2], [8, 2, 2]], width = 16, dilations = [1], contexts = [[2]] }
"""
KEPT_FILES = ["energy-training.csv", "energy-validation.csv", "logs", "run.json"]
TRAIN = ("train", "data", "--recipe", "tiny.toml")


@pytest.fixture
def data(cli):
    write("tiny.toml", TINY)
    for index in range(16):
        sound, events = tones(index, PITCH)
        write_audio(f"data/{index}.wav", sound)
        if index < 12:
            write(f"data/{index}.txt", lines(events))


def assert_it_learned(model, pitches=PITCH, rate=RATE, within=0.1):
    sound, events = tones(99, pitches, rate=rate, share=1)
    found = earmark.detect(sound, rate, model=model)
    assert list(found.label) == [label for *_, label in events]
    times = np.column_stack([found.onset, found.offset])
    assert times == pytest.approx(np.array([event[:2] for event in events]), abs=within)


def assert_it_is_safe_to_share(folder):
    private = [Path.cwd().name, Path(earmark.__file__).parent, sys.prefix, platform.platform()]
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        assert not [own for own in private if str(own).encode() in path.read_bytes()], path
        assert not {socket.gethostname(), str(os.getpid())} & set(path.name.split("."))
    kept = Path(folder, "training")
    assert sorted(path.name for path in kept.iterdir()) == KEPT_FILES
    assert all(re.fullmatch(r"events.out.tfevents.\d+", p.name) for p in kept.glob("logs/*"))
    for table in kept.glob("*.csv"):
        header, *rows = table.read_text().splitlines()
        assert header == ",".join(ENERGY_COLUMNS) and np.loadtxt(rows, delimiter=",").size


def test_with_no_settings_it_learns_sounds_above_10_khz(cli):
    pitches = {"cricket": 11000, "bat": 14000}
    for index in range(30):
        sound, events = tones(index, pitches, rate=44100)
        write_audio(f"data/{index}.flac", sound, 44100)
        write(f"data/{index}.txt", lines(events))
    status, out, err = cli("train", "data", "-o", "data/model", "--steps", 90, "--set", "crop=2")
    assert status == 0 and "builtin, at 32 kHz" in err and "taken as absent" in err
    assert all(word in out for word in ("psds1_macro", "event_f1", " to ", "kWh", "GMACs"))
    assert_it_learned("data/model", pitches, 44100)
    assert len(earmark.detect(np.zeros(RATE), RATE, model="data/model")) == 0
    assert_it_is_safe_to_share("data/model")
    logs = EventAccumulator("data/model/training/logs").Reload()
    assert [scalar.step for scalar in logs.Scalars("loss/frames")] == list(range(10, 91, 10))
    assert "already exists" in cli("train", "data", "-o", "data/model", "--steps", 40).err


def test_a_bank_of_clips(cli):
    for label, hertz in PITCH.items():
        for take in range(8):
            write_audio(
                f"data/bank/{label}/{take}.wav",
                bursts(1.5, [(0.2, 1)], hertz=hertz * (1 + take / 40)),
            )
    model = earmark.train("data", "model", recipe=write("tiny.toml", TINY))
    assert_it_learned(model)
    write_audio("data/bank/rare/only.wav", bursts(1, [(0, 1)]))
    assert "'rare' need clips from more sources" in cli(*TRAIN, "-o", "other").err
    assert not Path("other").exists()


def test_weak_labels_alone_find_the_times_and_minutes_end_the_run(cli, data):
    table = [("filename", "event_labels")]
    for index in range(40):
        sound, events = tones(index, PITCH, 2, share=0.5)
        write_audio(f"weak/audio/{index}.wav", sound)
        table.append((f"{index}.wav", ",".join(label for *_, label in events)))
    write("weak/tags.tsv", lines(table))
    model = earmark.train(
        "weak",
        "a",
        recipe="tiny.toml",
        steps=250,
        settings={"loop.pooling": "power", "loop.pooling_power": 1},
    )
    new = {f"{seed}": tones(seed, PITCH) for seed in range(100, 112)}
    truth = earmark.Events.from_rows([(n, *e) for n, (_, own) in new.items() for e in own])
    found = model.decoder.decode({name: model.score(own[0], RATE) for name, own in new.items()})
    assert earmark.evaluate(truth, found, metrics="intersection_f1")["intersection_f1"].value > 0.8
    assert list(model.manifest.provenance["validation"]["figures"]) == ["tagging_f1"]
    hurried = earmark.train("data", "b", recipe="tiny.toml", steps=10**6, minutes=0.01)
    assert hurried.manifest.provenance["steps"] == 10


def small_transformer():
    """A network like ATST-F, which is saved as the model `start`."""
    torch.manual_seed(0)
    shape = asdict(NETWORKS["atst-f"]) | {"architecture": AtstSettings(width=64, layers=1, heads=2)}
    network = Network(NetworkSettings(**shape | {"front_end": NETWORKS["atst-f"].front_end}), 1)
    save_network(
        network,
        Path("start"),
        labels=["x"],
        offline=Profile(window=10, hop=5),
        live=Profile(window=10, hop=1),
    )
    return network


def test_a_large_model_is_frozen_on_a_cpu_and_gets_finer_frames(cli, data):
    network = small_transformer()
    settings = {"frame": 0.01, "loop.learning_rate": 0.1, "data.held_out_share": 0.5}
    for index in range(12, 16):  # A figure needs ten held-out events.
        write(f"data/{index}.txt", lines(tones(index, PITCH)[1]))
    write("heard.tsv", "filename\tonset\toffset\n0.wav\t0\t4\n")
    paths = {"start_from": Path("start").absolute(), "reviewed": "heard.tsv"}
    model = earmark.train(
        Path("data").absolute(), "model", steps=150, device="cpu", settings=settings, **paths
    )
    assert_it_is_safe_to_share("model")
    assert (model.manifest.frame_samples, model.profile.window) == (160, 2.5)
    assert load_network(Path("model")).backbone.patches.weight.equal(
        network.backbone.patches.weight
    )
    assert model.manifest.provenance["validation"]["figures"]["segment_f1"]["value"] > 0.8


def test_five_partial_marks_give_advice_and_no_figure_and_the_command_ends_cleanly(cli):
    for index in range(5):
        sound, events = tones(index, PITCH, share=1)
        write_audio(f"data/{index}.wav", sound)
        write(f"data/{index}.txt", lines(events[:1]))
    command = [sys.executable, "-m", "earmark", "train", "data", "-o", "model", "--steps", "2"]
    command += ["--partial-labels", "--set", "crop=2"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 and "Note:" not in done.stdout, done.stdout
    assert "Energy: training" in done.stdout.splitlines()[-1], done.stdout
    assert "--reviewed" in done.stdout and "finds none of the labelled events" in done.stdout
    assert "psds" not in done.stdout and "_f1" not in done.stdout
    assert earmark.load_model("model").manifest.provenance["validation"]["figures"] == {}


@pytest.mark.parametrize("verdicts", [False, True])
def test_from_a_few_marks_train_does_as_well_as_find(cli, shared, verdicts):
    finch = shared / "audio/finch/train"
    truth = earmark.read_events(finch / "events.tsv")
    truth = truth.within(truth.recordings[:8])
    new = truth.within(truth.recordings[5:])
    Path("data").mkdir()
    for name in truth.recordings[:5]:
        shutil.copy(finch / "audio" / name, "data")
    marks = [e[:4] for e in truth if e.label == "syllable_2"][:5]
    if verdicts:
        others = [(*e[:3], "syllable_2", "no") for e in truth if e.label == "syllable_1"][:5]
        marks = [("filename", "onset", "offset", "label", "verdict"), *marks, *others]
    write("data/marks.tsv", lines(marks))
    done = cli("train", "data", "-o", "trained", *([] if verdicts else ["--partial-labels"]))
    assert done.status == 0 and "`find` learnt from 5 example" in done.out, done.err
    assert "already exists" in cli("train", "data", "-o", "trained", "--partial-labels").err
    earmark.find("data", like="data/marks.tsv", save="found")

    def f1(folder):
        model = earmark.load_model(folder)
        found = [model.detect(finch / "audio" / name) for name in new.recordings]
        found = earmark.Events.concatenate(found)
        return earmark.evaluate(new, found, labels="syllable_2", metrics="iou_f1")["iou_f1"].value

    assert f1("trained") >= f1("found") > 0.7


def test_metering_energy_asks_no_server_whatever_codecarbon_is_told(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("requests.Session.request", lambda *_, url, **__: asked.append(url))
    monkeypatch.setenv("CODECARBON_ELECTRICITYMAPS_API_TOKEN", "mine")
    monkeypatch.setenv("CODECARBON_CO2_SIGNAL_API_TOKEN", "mine")
    with metered(tmp_path / "energy.csv") as used:
        time.sleep(0.05)
    assert used["kwh"] > 0 and asked == []


def test_energy_is_saved_as_it_goes_so_that_a_kill_loses_little(tmp_path, monkeypatch):
    monkeypatch.setattr("earmark.training.run.SAVING_SECONDS", 0.05)
    table = write(tmp_path / "energy.csv", "energy_consumed\n2\n")
    with metered(table) as used:
        waits = (time.sleep(0.02) for _ in range(1000))
        assert any(earlier_kwh(table) > 2 for _ in waits)
    assert earlier_kwh(table) == pytest.approx(2 + used["kwh"], abs=1e-12)


def test_a_killed_run_goes_on_to_the_same_result(cli, data):
    options = ["--set", "loop.consistency_weight=1", "--set", "loop.mixup_share=0.5"]
    command = [*TRAIN, *options, "--set", "loop.checkpoint_seconds=0.2", "-o"]
    running = subprocess.Popen([sys.executable, "-m", "earmark", *command, "killed"])
    while not Path("killed/training/checkpoint.safetensors").exists():
        assert running.poll() is None
        time.sleep(0.01)
    running.kill()
    running.wait()
    assert "other settings" in cli(*command, "killed", "--seed", 1).err
    assert "Going on from step" in cli(*command, "killed").err
    assert cli(*command, "whole").status == 0
    killed, whole = (load_file(f"{name}/weights.safetensors") for name in ("killed", "whole"))
    assert all(np.array_equal(killed[name], whole[name]) for name in whole)
    assert_it_learned("killed")
    assert_it_is_safe_to_share("killed")


def test_a_run_that_release_0_2_stopped_goes_on(cli, data):
    shutil.copytree(Path(__file__).parent / "stored/run-1", "model")
    options = ["--set", "network.nearby_frames=5", "--set", "loop.checkpoint_seconds=2"]
    # What a version 1 run kept that was private: a path, the host and the hardware.
    start = str(shutil.copytree(Path(__file__).parent / "stored/model-1", Path("a").absolute()))
    record = json.loads(Path("model/training/run.json").read_text())
    record["settings"]["baseline"] = start
    write("model/training/run.json", json.dumps(record))
    write(f"model/training/logs/events.out.tfevents.17.{socket.gethostname()}.99.0", "")
    table = [("os", *ENERGY_COLUMNS), (platform.platform(), 60, 1, 0, 1, 2)]
    write("model/training/energy-training.csv", lines(table, ","))
    assert "other settings" in cli(*TRAIN, *options, "--set", "baseline=./a", "-o", "model").err
    status, out, err = cli(*TRAIN, *options, "--set", f"baseline={start}", "-o", "model")
    assert status == 0 and "Going on from step 36" in err and "training 2.0" in out
    assert_it_learned("model")
    assert_it_is_safe_to_share("model")


def test_a_stopped_run_of_version_1_keeps_its_frames(cli, monkeypatch):
    for index in range(4):
        sound, events = tones(index, PITCH, length=(0.08, 0.08), share=1)
        write_audio(f"data/{index}.wav", sound)
        write(f"data/{index}.txt", lines(events))
    monkeypatch.setattr(Exporter, "export", lambda *_: sys.exit(9))
    command = ["train", "data", "--steps", 1, "--set", "crop=0.4", "-o", "model"]
    assert "frames of 20 ms" in cli(*command).err
    record = Path("model/training/run.json")
    write(record, json.dumps(json.loads(record.read_text()) | {"format_version": 1}))
    err = cli(*command).err
    assert "frames of 10 ms" in err and "Going on from step 1" in err


def test_a_stopped_run_keeps_the_builtin_model_that_it_began_with(cli, data, monkeypatch):
    command = ["train", "data", "--steps", 2, "--set", "loop.frozen=['backbone']", "-o", "model"]
    with monkeypatch.context() as patch:
        patch.setattr(Exporter, "export", lambda *_: sys.exit(9))
        assert cli(*command).status == 9
    kept = "model/training/builtin/weights.safetensors"
    earlier = {name: np.asarray(abs(own)) for name, own in load_file(kept).items()}
    save_file(earlier, kept)
    Path(kept).parent.rename("away")  # As release 0.2 left a run.
    assert "Finish it with release 0.3" in cli(*command).err
    Path("away").rename(Path(kept).parent)
    assert cli(*command).status == 0
    name = "backbone.collapse.0.weight"
    assert np.array_equal(load_file("model/weights.safetensors")[name], earlier[name])
    assert not Path("model/training/builtin").exists()


@pytest.mark.parametrize("spread", ["devices", "machines"])
def test_two_processes_train_one_model(cli, data, monkeypatch, spread):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [*TRAIN, "-o", "model", "--device", "cpu"]
    command += ["--set", f"loop.{spread}=2", "--set", "loop.batch=4", "--set", "loop.epochs=30"]
    for key, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NODE_RANK": "0"}.items():
        monkeypatch.setenv(key, value)
    words, second = [sys.executable, "-m", "earmark", *command], os.environ | {"NODE_RANK": "1"}
    other = subprocess.Popen(words, env=second) if spread == "machines" else None
    assert cli(*command).status == 0
    assert other is None or other.wait(300) == 0
    # Twenty labelled crops fill three quarters of three steps of eight, and not of six of four.
    assert json.loads(Path("model/model.json").read_text())["provenance"]["steps"] == 90
    assert_it_learned("model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "loop.stepz=3"], "loop.stepz"),
        (["--set", "sources.a.lables=x"], "lables"),
        (["--set", "sources.a.labels=x.tsv"], "x.tsv"),
        (["--set", "loop.class_weights.lwo=2"], "lwo"),
        (["--set", "validation.metric=f1"], "no metric"),
        (["--set", "loop.frozen=['bakbone']"], "bakbone"),
        (["--variant", "crnn"], "no variant"),
        (["--recipe", "other"], "no recipe"),
        (["--start-from", "nothing"], "no model"),
        (["--minutes", "0"], "minutes"),
        (["--device", "abacus"], "abacus"),
        (["--seed", 10**30], "seed"),
        (["--set", "scenes.event_db=[0,100000]"], "scenes.event_db"),
        (["--set", "loop.learning_rate=nan"], "learning_rate"),
        (["--set", "loop.batch=60000"], "loop.batch"),
        (["--set", "loop.gain_db=1e9"], "gain_db"),
        (["--set", "network.front_end.bands=1000000"], "bands"),
        (["--set", "network.architecture.width=1000000"], "sizes"),
        (["--set", "network.architecture.layers=[[8, 0, 0]]"], "sizes"),
        (["--set", "crop=1e-9"], "crop"),
    ],
)
def test_mistakes_stop_training_before_it_starts(cli, data, arguments, message):
    status, _, err = cli(*TRAIN, "-o", "model", *arguments)
    assert status == 2 and message in err and not Path("model").exists()


@pytest.mark.parametrize("limit", [10, 10**5, 3 * 10**6])
def test_a_full_disk_is_named_with_the_users_folder_and_nothing_is_left(cli, data, limit):
    """A limit on a file's size fails a write as a full disk does: the record, weights or audio."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        status, _, err = cli(*TRAIN, "-o", "model", "--set", "scenes.seconds=2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 2 and "File too large" in err and not Path("model").exists()
    assert "Error: model" in err and ".part" not in err


def test_an_output_that_cannot_be_written_is_named(cli, data):
    status, _, err = cli(*TRAIN, "-o", "tiny.toml/model")
    assert status == 2 and "tiny.toml/model cannot be written: Not a directory" in err
    Path("locked").mkdir(0o555)
    if not os.access("locked", os.W_OK):  # The administrator may write anywhere.
        status, _, err = cli(*TRAIN, "-o", "locked/model")
        assert status == 2 and "locked/model cannot be written: Permission denied" in err


def test_the_builtin_recipe_states_the_shipped_network_windows_and_decoders(builtin):
    recipe = Recipe.parse(load_recipe("builtin"), "builtin")
    assert recipe.network == load_network(BUILTIN).settings
    assert (recipe.offline, recipe.live) == (builtin.manifest.offline, builtin.manifest.live)
    for rule in builtin.decoder.rules(builtin.labels):
        assert rule.changed(threshold=recipe.decoder.default.threshold) == recipe.decoder.default
    assert earmark.load_model(profile="live").decoder == recipe.live_decoder


def test_the_builtin_weights_had_the_steps_of_their_recipe(builtin):
    recipe = Recipe.parse(load_recipe("builtin"), "builtin")
    # A batch norm counts the steps that it was trained for, whatever model.json says.
    weights = load_file(BUILTIN / "weights.safetensors")
    counts = {name: count for name, count in weights.items() if name.endswith("batches_tracked")}
    assert len(counts) == 11
    for name, count in counts.items():  # The starting model had the 8,000 or 9,000.
        was_frozen = name.startswith(recipe.loop.frozen)
        assert count == (8000 if was_frozen else 9000 + recipe.loop.steps), name
    recorded = Recipe.parse(builtin.manifest.provenance["recipe"], "model.json")
    assert (recipe.data, recipe.scenes, recipe.loop) == (
        recorded.data,
        recorded.scenes,
        recorded.loop,
    )
