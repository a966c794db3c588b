"""Each recipe page's commands, on a miniature of its data and with smaller networks."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import miniatures
import numpy as np
import pytest
import torch
import yaml
from helpers import RATE, bursts, commands_in, write, write_audio
from safetensors.numpy import load_file

import earmark
from earmark.detection.catalogue import PUBLISHED
from earmark.networks.importing import NETWORKS, pack_template
from earmark.networks.network import Network
from earmark.networks.pretrained import AtstSettings, BeatsSettings
from earmark.recipes import submission
from earmark.recipes.experiments import load_recipe
from earmark.training.discover import existing
from earmark.training.recipe import Recipe

SMALL_2017 = {
    "network.sample_rate": 16000,
    "network.front_end": "{window=320, hop=320, fft=320, bands=16, high_hz=8000}",
    "loop.steps": 80,
    "loop.learning_rate": 0.02,
    "validation.every_epochs": 20,
}
SMALL_CRNN = {
    "network.front_end": "{window=640, hop=640, fft=640, bands=16, high_hz=8000}",
    "network.architecture": "{channels=[8,8], units=8}",
    "crop": 3,
    "loop.batch": 6,
}


def run_page(cli, page, small, before=lambda words: None):
    """Gives each training command's results by its output folder and last variant."""
    results, errors = {}, ""
    for line in commands_in(f"docs/recipes/{page}.md"):
        words = shlex.split(line)[1:]
        extra = before(words) or []
        if words[0] == "train":
            changes = small | (SMALL_CRNN if "crnn" in words else {})
            sets = [word for key, value in changes.items() for word in ("--set", f"{key}={value}")]
            extra = [*sets, *extra]
        status, out, err = cli(*words, *extra)
        assert status == 0, (line, out, err)
        errors += err
        if words[0] == "train":
            assert "kWh" in out and "GMACs" in out
            folder = Path(words[words.index("-o") + 1])
            results |= {
                f"{folder}/{p.stem}": json.loads(p.read_text()) for p in folder.glob("[rtf]*.json")
            }
    return results, errors


def value(results, key, metric, row="test"):
    return results[key][row]["metrics"][metric]["value"]


def put(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def test_dcase2017_task2(cli, zenodo):
    miniatures.task2(zenodo)
    for take in range(6):
        for index, label in enumerate(["crying_baby", "glass_breaking", "fireworks"]):
            write_audio(
                f"bank/{label}/{take}.wav",
                bursts(1.5, [(0.1, 1.2)], hertz=500 * 2**index + 9 * take),
            )
        write_audio(
            f"backgrounds/{take}.wav", np.random.default_rng(take).normal(0, 0.05, 5 * RATE)
        )

    def fewer(words):
        if words[0] == "synth":
            return ["--count", 10, "--set", "rare.seconds=4"]
        return ["--set", 'experiment.parts=["gunshot"]'] * (words[-1] in ("crnn", "evaluation"))

    results, errors = run_page(cli, "dcase2017-task2", SMALL_2017, fewer)
    assert "1 labelled recording(s) have no audio" in errors
    for name in ("mlp", "crnn", "final", "own-mlp"):
        metric = results[f"{name}/results"]["test"]["metrics"]["onset_er_macro"]
        assert metric["low"] <= metric["value"] < 0.3
    assert earmark.load_model("mlp/babycry").labels == ("babycry",)


def test_dcase2017_task3(cli, zenodo):
    miniatures.task3(zenodo)
    results, _ = run_page(cli, "dcase2017-task3", SMALL_2017)
    assert value(results, "folds/results", "segment_er") < 0.3
    assert value(results, "final/results", "segment_er") < 0.3
    assert sorted(path.name for path in Path("folds").glob("fold*")) == [f"fold{i}" for i in "1234"]


def test_dcase2017_task4(cli, zenodo, monkeypatch):
    put("cars", miniatures.task4(zenodo, monkeypatch))
    results, errors = run_page(
        cli, "dcase2017-task4", SMALL_2017 | {"loop.steps": 300, "loop.pooling_power": 1}
    )
    assert "The rest belong in cars/audio" in errors
    for name in ("mlp", "final"):
        assert value(results, f"{name}/results", "segment_f1") > 0.8
        assert value(results, f"{name}/results", "tagging_f1") > 0.9


# Small checkpoints in the layout of the released ones. The names are those that the authors' source
# gives its layers: `beats/` in microsoft/unilm, and `models/` in fschmid56/PretrainedSED.


def layers(prefix, shapes):
    """A weight of each shape, with its bias. A shape of one number is a layer norm's."""
    tensors = {}
    for name, shape in shapes.items():
        weight = torch.randn(shape) / (3 * shape[1]) ** 0.5 if shape[1:] else torch.ones(shape)
        tensors[f"{prefix}{name}.weight"] = weight
        tensors[f"{prefix}{name}.bias"] = torch.zeros(shape[0])
    return tensors


def small_beats(monkeypatch, file):
    small = BeatsSettings(width=16, layers=1, heads=2)
    monkeypatch.setitem(NETWORKS, "beats", replace(NETWORKS["beats"], architecture=small))
    torch.manual_seed(0)
    stem = {"layer_norm": [512], "post_extract_proj": [16, 512], "encoder.layer_norm": [16]}
    block = {f"self_attn.{name}_proj": [16, 16] for name in ("q", "k", "v", "out")} | {
        "self_attn.grep_linear": [8, 8],
        "self_attn_layer_norm": [16],
        "fc1": [64, 16],
        "fc2": [16, 64],
        "final_layer_norm": [16],
    }
    tensors = {
        **layers("", stem),
        **layers("encoder.layers.0.", block),
        "patch_embedding.weight": torch.randn(512, 1, 16, 16) / 28,
        "encoder.pos_conv.0.weight_g": torch.full((1, 1, 128), 0.2),
        "encoder.pos_conv.0.weight_v": torch.randn(16, 1, 128),
        "encoder.pos_conv.0.bias": torch.zeros(16),
        "encoder.layers.0.self_attn.grep_a": torch.ones(1, 2, 1, 1),
        "encoder.layers.0.self_attn.relative_attention_bias.weight": torch.randn(320, 2),
    }
    torch.save({"cfg": {"encoder_layers": 1}, "model": tensors}, file)


def small_atst(monkeypatch, file):
    small = AtstSettings(width=16, layers=1, heads=2)
    monkeypatch.setitem(NETWORKS, "atst-f", replace(NETWORKS["atst-f"], architecture=small))
    monkeypatch.setattr("earmark.detection.conversion.TEMPLATES", Path("templates").absolute())
    pack_template("atst-f", Path("templates"))
    torch.manual_seed(0)
    block = {
        "norm1": [16],
        "attn.proj": [16, 16],
        "norm2": [16],
        "mlp.fc1": [64, 16],
        "mlp.fc2": [16, 64],
    }
    tensors = {
        **layers("model.atst.", {"patch_embed.patch_embed": [16, 256], "norm_frame": [16]}),
        **layers("model.atst.blocks.0.", block),
        **layers("", {"strong_head": [447, 16], "weak_head": [447, 16]}),
        "model.atst.blocks.0.attn.qkv.weight": torch.randn(48, 16) / 7,
        "model.atst.pos_embed": torch.randn(1, 251, 16) / 50,
        "model.atst.mask_embed": torch.zeros(1, 1, 16),
    }
    torch.save(tensors, file)


def test_dcase2024_and_its_submission(cli, zenodo, monkeypatch):
    put("dcase", miniatures.dcase2024(zenodo))
    small_beats(monkeypatch, "BEATs_iter3_plus_AS2M.pt")
    monkeypatch.setattr(submission, "CLIPS", 2)
    page = (Path(__file__).parent.parent / "docs/recipes/dcase2024.md").read_text("utf-8")
    write("about.yaml", re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    write("report.pdf", "%PDF-1.4")
    small = {
        "network.front_end": "{window=512, hop=512, bands=16}",
        "network.architecture": "{channels=[8,16], units=32, momentum=0.1, masked_frames=0}",
        "loop": "{steps=90, batch=10, learning_rate=0.02, teacher_decay=0.8, mixup_share=0.1}",
        "loop.optimizer": "muon",  # In so few steps, AdamW learns with only some stand-ins.
        "validation.every_epochs": 20,
        "sources": "{maestro.share=30, unlabelled.share=6, weak.share=6}",
    }

    def fewer(words):
        """The winner's four stages, of one run."""
        changes = ["loop.steps=3", "experiment.runs=1", "experiment.second_stage.loop.accumulate=1"]
        return [word for change in changes for word in ("--set", change)] * ("cp-jku" in words)

    results, _ = run_page(cli, "dcase2024", small, fewer)
    beats, frozen, tuned = (
        load_file(f"{folder}/weights.safetensors")[f"{name}.widen.weight"]
        for folder, name in [
            ("dcase/beats-backbone", "backbone"),
            ("winner/round-1/first-stage/run-1", "frozen.1"),
            ("winner/run-1", "frozen.1"),
        ]
    )
    assert (frozen == beats).all() and 0 < np.abs(tuned - beats).max() < 1e-3
    assert results["runs/results"]["test"]["metrics"]["ranking_score"]["deviation"] is not None

    system = Path("task4/Doe_Example_task4_1")
    meta = yaml.safe_load((system / f"{system.name}.meta.yaml").read_text())
    assert meta["results"]["devtest"]["desed"]["PSDS1"] == round(
        value(results, "runs/results", "psds1"), 4
    )
    assert meta["system"]["complexity"]["energy_consumption"]["baseline"]["training_kwh"] > 0
    raw, processed = (
        earmark.read_scores(system / name)["e1"]
        for name in submission.output_names(system.name, 2)[::-1]
    )
    model = earmark.load_model("runs/run-2")
    assert raw.values == pytest.approx(
        model.score("dcase/audio/eval24/eval24/e1.wav").values, abs=1e-6
    )
    assert processed.values == pytest.approx(model.decoder.process(raw).values, abs=1e-6)

    shutil.rmtree(system / f"{system.name}_run3.output")
    write(system / f"{system.name}_run1.output/e2.tsv", "onset\toffset\tDog\n0\t1\t0.5\n")
    meta["submission"]["name"] = "The Baseline"
    write(system / f"{system.name}.meta.yaml", yaml.safe_dump(meta))
    status, out, _ = cli("submit", "task4", "--check")
    assert status == 1 and len(out.splitlines()) == 3
    assert all(text in out for text in ("run3.output is missing", "27 classes", "word baseline"))
    assert value(results, "runs/results", "psds1") > 0.7  # By chance, 0 and 0.05.
    assert value(results, "runs/results", "mpauc") > 0.8


def test_realdesed(cli, zenodo, monkeypatch):
    miniatures.realdesed(zenodo)
    small_atst(monkeypatch, "atst.pt")
    assert cli("models", "import", "atst-f", "atst.pt").status == 0
    small = {
        "loop": "{steps=70, batch=4, learning_rate=0.02, warm_up_steps=5, warp_share=0.05}",
        "validation.every_epochs": 20,
    }

    def fewer(words):
        sweep = ["--set", 'experiment.sweep=["random-epoch", "collector"]'] * ("table1" in words)
        return ["--runs", 1, *sweep] * (words[0] == "train")

    results, errors = run_page(cli, "realdesed", small, fewer)
    assert errors.count("Trained for") == 3
    assert value(results, "runs/results", "psds1_macro") > 0.7
    assert list(results["sweep/table1"]) == ["random-epoch", "collector"]
    assert (len(results["runs/table2"]), len(results["runs/table3"])) == (4, 8)
    assert value(results, "runs/table3", "psds1_macro", "hop 7.5") > 0.7
    groups = results["runs/figure"]["test"]["by"]
    assert list(groups["recording_device"]) == ["android", "ios", "other"]
    assert list(groups["recording_environment"]) == ["hallway", "kitchen"]
    assert len(list(Path("runs").glob("figure-*.png"))) == 3


@pytest.mark.parametrize(
    ("label", "is_valid"),
    [("Doe_CP-JKU_task4_1", True), ("van_Dijk_TU_Delft_task4_1", False), ("Doe_task4_1", False)],
)
def test_a_submissions_label_has_four_parts(label, is_valid):
    assert bool(submission.SYSTEM_LABEL.fullmatch(label)) == is_valid


@pytest.mark.parametrize("home", ["maestro", "MAESTRO_original/maestro_dev"])
def test_maestro_is_found_where_either_script_puts_it(tmp_path, home):
    (tmp_path / home / "development_audio").mkdir(parents=True)
    source = load_recipe("dcase2024")["sources"]["maestro"]
    assert existing(tmp_path, [source["audio"]]) == [tmp_path / home / "development_audio"]


def full_size(name, *variants):
    settings = load_recipe(name, variants)
    return Recipe.parse(
        {k: v for k, v in settings.items() if k not in ("test", "experiment")}, name
    )


def has(settings, **expected):
    assert {key: getattr(settings, key) for key in expected} == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("task", "234")
def test_the_full_size_settings_of_2017(task):
    recipe = full_size(f"dcase2017-task{task}")
    assert recipe.network == NETWORKS["dcase2017"]
    assert recipe.loop.batch * recipe.crop * 44100 / recipe.network.frame_samples == 256
    has(
        recipe.loop,
        epochs=200,
        learning_rate=0.001,
        weight_decay=0,
        decay="none",
        targets="cover",
        positive_weight=1,
        mixup_share=0,
        masked_bands=0,
    )
    has(recipe.validation, patience=10, patient_epochs=100, every_epochs=1)
    has(
        recipe.decoder.default,
        method="median",
        length=27 * 0.02,
        ends="zero",
        threshold=0.5,
        max_gap=0,
        min_length=0,
    )
    assert (recipe.data.held_out_share, recipe.sources["train"].select) == (0.1, "accuracy")


def test_the_full_size_settings_of_2024():
    recipe = full_size("dcase2024")
    network = Network(
        replace(
            recipe.network,
            frozen=replace(recipe.network.frozen, architecture=BeatsSettings(layers=0)),
        ),
        27,
    )
    assert (
        sum(weight.numel() for weight in network.parameters() if weight.requires_grad) == 1_785_094
    )
    assert recipe.network.front_end == NETWORKS["dcase2024"].front_end
    assert recipe.labels == PUBLISHED["dcase2024"].labels
    assert recipe.decoder.labels == PUBLISHED["dcase2024"].decoder("median").labels
    assert [source.share for source in recipe.sources.values()] == [12, 6, 6, 12, 24, 0]
    has(
        recipe.loop,
        epochs=300,
        batch=60,
        learning_rate=0.001,
        gradient_norm=5,
        warm_up_share=50 / 300,
        decay_from=100 / 300,
        ramp_share=50 / 300,
        consistency_weight=2,
        teacher_decay=0.999,
        mixup_share=0.5,
        mixup_alpha=0.2,
        mixup="energies",
        pooling="attention",
    )
    maestro = recipe.sources["maestro"]
    assert set(maestro.annotates) == {*recipe.labels[10:], "Speech", "Dishes"}
    assert (len(maestro.mapping), len(maestro.select_labels), maestro.consistency) == (4, 11, False)
    scenes = "cafe_restaurant city_center grocery_store metro_station residential_area".split()
    assert (
        sum(bool(maestro.without.search(f"{s}_{i:02d}")) for s in scenes for i in range(20)) == 16
    )


def test_the_full_size_settings_of_realdesed():
    recipe = full_size("realdesed")
    has(
        recipe.loop,
        epochs=100,
        batch=48,
        learning_rate=4e-5,
        weight_decay=0.001,
        layer_decay=1,
        warm_up_steps=1000,
        decay="cosine",
        mixup_share=0.5,
        mixup="levels",
        warp_share=0.5,
        targets="centre",
    )
    has(recipe.offline, window=10, hop=5, floor=0.3, past_end=True, stitch="mean")
    has(recipe.decoder.default, length=9 * 0.04, ends="copy")
    has(recipe.sources["train"], combine="weighted-reviewed", power=16, by_length=False)
    assert (recipe.start_from, recipe.crop, recipe.validation.every_epochs) == ("atst-f", 10, 5)
    assert len(load_recipe("realdesed", ["table1"])["experiment"]["sweep"]) == 10


def test_two_variants_that_name_their_results_keep_the_rest_of_the_test():
    test = load_recipe("realdesed", ["table1", "figure"])["test"]
    assert (test["name"], test["protocol"]) == ("figure", "realdesed")
