"""A researcher's own module, an ONNX file, and encoders from Hugging Face."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import RATE, tones, write, write_audio
from safetensors.numpy import load_file
from test_training import PITCH, assert_it_is_safe_to_share, assert_it_learned, data  # noqa: F401
from torch import nn

import earmark
from earmark.audio import read_audio
from earmark.networks.hugging_face import Whisper, load_encoder
from earmark.networks.own import OwnNetwork


class Bands(nn.Module):
    """The logits of the two tones, by a rule. Its STFT gives one frame more than the window has."""

    sample_rate, window, labels = RATE, 2, tuple(PITCH)

    def forward(self, samples):
        taper = torch.hann_window(640)
        spectrum = torch.stft(samples, 640, 320, window=taper, return_complex=True).abs()
        at_pitches = spectrum[:, [hertz // 25 for hertz in PITCH.values()]]
        return 4 * (at_pitches + 1e-3).log().transpose(1, 2) - 4


class Crnn(nn.Module):
    """As researchers write them, with a `view` and a GRU."""

    window = 2

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1)
        self.gru = nn.GRU(4 * 32, 16, batch_first=True)

    def forward(self, samples):
        taper = torch.hann_window(512)
        power = torch.stft(samples, 512, 512, window=taper, return_complex=True).abs()[:, :256] ** 2
        bands = (power.unflatten(1, (32, 8)).sum(dim=2) + 1e-2).log() / 4
        x = self.conv(bands[:, None])
        return self.gru(x.view(len(x), 4 * 32, -1).transpose(1, 2))[0]


def changed(base=Bands, then=lambda output: output, **attributes):
    def forward(self, samples):
        return then(base.forward(self, samples))

    return type("Mine", (base,), {"forward": forward, **attributes})()


def as_onnx(module, path):
    torch.onnx.export(module.eval(), (torch.zeros(1, 2 * RATE),), path, external_data=False)


def test_a_module_with_labels_detects_in_long_audio(cli):
    assert_it_learned(Bands())
    sound, events = tones(3, PITCH, 31, share=1)
    write_audio("long.wav", sound)
    found = earmark.detect("long.wav", model=Bands(), labels="high", output="found.tsv")
    assert found.onset == pytest.approx([e[0] for e in events if e[2] == "high"], abs=0.06)
    assert len(earmark.load_model(Bands()).score("long.wav")) == 31 * 50


@pytest.mark.usefixtures("data")
def test_a_module_is_trained_and_its_model_needs_neither_its_code_nor_pytorch():
    torch.manual_seed(0)
    module = Crnn()
    before = module.conv.weight.clone()
    settings = {"loop.learning_rate": 0.01}
    model = earmark.train("data", "model", start_from=module, steps=100, settings=settings)
    assert_it_learned(model)
    assert module.conv.weight.equal(before) and module.training
    trained = load_file("model/weights.safetensors")["backbone.conv.weight"]
    assert np.abs(trained - before.detach().numpy()).max() > 0.01
    assert model.manifest.provenance["recipe"]["start_from"] == "module Crnn"
    assert_it_is_safe_to_share("model")
    code = "import earmark, sys; print(len(earmark.detect('data/0.wav', model='model')))"
    code += "; assert 'torch' not in sys.modules"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert int(out) == len(model.detect("data/0.wav")) > 0
    with pytest.raises(earmark.EarmarkError, match="only in ONNX Runtime"):
        earmark.load_model("model", runtime="torch")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (changed(then=lambda output: (output, output)), "must map samples"),
        (changed(then=lambda output: output.mean(dim=1)), r"gives \(2, 2\)"),
        (changed(then=lambda output: output.transpose(1, 2)), "frames must come before"),
        (changed(then=torch.sigmoid), "Leave out its last sigmoid"),
        (changed(labels=()), "needs the attribute `labels`"),
        (changed(sample_rate="16k"), "whole number of hertz"),
        (nn.Linear(3, 3), "Linear must map samples"),
        ([Bands(), "builtin"], "only by itself"),
    ],
)
def test_a_module_that_does_not_fit_is_told_why(module, message):
    with pytest.raises(earmark.EarmarkError, match=message):
        earmark.load_model(module)


@pytest.mark.usefixtures("data")
def test_a_module_that_cannot_be_saved_fails_before_it_is_trained():
    module = changed(then=lambda output: output + torch.rand_like(output))
    with pytest.raises(earmark.EarmarkError, match="other values in ONNX"):
        earmark.train("data", "model", start_from=module, steps=10**9)
    assert not Path("model").exists()


@pytest.mark.usefixtures("data")
def test_a_module_replaces_a_recipes_network_and_keeps_the_logits_that_it_has():
    model = earmark.train("data", "model", recipe="tiny.toml", start_from=Bands(), steps=1)
    assert_it_learned(model)
    assert (model.labels, model.manifest.offline.window) == (("high", "low"), 2)


@pytest.mark.parametrize(
    ("frames", "frame_samples"), [(100, 320), (101, 320), (99, 320), (63, 500), (67, 478)]
)
def test_the_frame_length_follows_from_the_output(frames, frame_samples):
    module = changed(then=lambda output: output[:, :frames])
    assert OwnNetwork.of(module).settings.frame_samples == frame_samples


@pytest.mark.usefixtures("data")
def test_an_onnx_file_detects_and_can_be_trained_on(cli):
    as_onnx(changed(then=torch.sigmoid), "mine.onnx")
    importing = ("models", "import", "onnx", "mine.onnx", "-o")
    assert "Give --rate" in cli(*importing, "mine").err
    assert "number of its labels" in cli(*importing, "mine", "--rate", RATE, "--labels", "a").err
    assert "labels.txt" in cli(*importing, "mine", "--rate", RATE, "--labels", "labels.txt").err
    write("labels.txt", "")
    assert "no label in" in cli(*importing, "mine", "--rate", RATE, "--labels", "labels.txt").err
    write("labels.txt", "low\r\n\r\nhigh \r\n")
    assert cli(*importing, "mine", "--rate", RATE, "--labels", "labels.txt").status == 0
    sound = tones(1, PITCH)[0]
    expected = earmark.load_model(Bands()).score(sound, RATE).values
    assert earmark.load_model("mine").score(sound, RATE).values == pytest.approx(expected, abs=0.01)

    settings = {"loop.learning_rate": 0.1}
    model = earmark.train("data", "model", start_from="mine", steps=100, settings=settings)
    assert_it_learned(model)
    assert_it_is_safe_to_share("model")
    assert cli("models", "info", "model").status == 0

    write("broken.onnx", "not a graph")
    status, _, err = cli("models", "import", "onnx", "broken.onnx", "-o", "other", "--rate", RATE)
    assert status == 2 and "broken.onnx must map" in err and not Path("other").exists()


def test_an_exported_model_is_imported_by_its_metadata(cli, builtin, example):
    assert cli("models", "export", "builtin", "-o", "one.onnx").status == 0
    assert cli("models", "import", "onnx", "one.onnx", "-o", "again", "--window", 10).status == 0
    again = earmark.load_model("again")
    assert again.labels == builtin.labels
    assert again.score(example).values == pytest.approx(builtin.score(example).values, abs=1e-4)
    assert again.embed(example).values.shape == builtin.embed(example).values.shape


# Hugging Face.


@pytest.fixture(scope="module")
def whisper():
    """The name of the real encoder, which is downloaded once."""
    try:
        transformers.AutoConfig.from_pretrained("openai/whisper-tiny")
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    return "hf:openai/whisper-tiny"


def test_whisper_gives_its_authors_embeddings(whisper, example, monkeypatch):
    monkeypatch.setattr(Whisper, "window", 30)
    sound = np.resize(read_audio(example, RATE), 30 * RATE)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(whisper[3:])
    theirs = transformers.AutoModel.from_pretrained(whisper[3:]).get_encoder()
    with torch.no_grad():
        features = extractor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        expected = theirs(features).last_hidden_state
        found = load_encoder(whisper)(torch.from_numpy(sound)[None])
    assert (found - expected).abs().mean() < 1e-3 * expected.abs().mean()


@pytest.mark.usefixtures("data")
def test_a_head_learns_on_the_frozen_whisper(cli, whisper):
    for index in range(12, 16):
        Path(f"data/{index}.wav").unlink()
    command = ("train", "data", "-o", "model", "--start-from", whisper, "--steps", 200)
    assert cli(*command, "--device", "cpu").status == 0
    assert_it_learned("model")
    recipe = json.loads(Path("model/model.json").read_text())["provenance"]["recipe"]
    assert (recipe["start_from"], recipe["loop"]["frozen"]) == (whisper, ["backbone"])


def small_encoder(kind):
    """An encoder with random weights, saved in the folder `encoder`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "ast":
        config = transformers.ASTConfig(**sizes, intermediate_size=32)
        extractor = transformers.ASTFeatureExtractor()
    else:
        convolutions = {"conv_dim": [8, 8], "conv_kernel": [160, 4], "conv_stride": [160, 4]}
        config = transformers.Wav2Vec2Config(**sizes, **convolutions, intermediate_size=32)
        extractor = transformers.Wav2Vec2FeatureExtractor()
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained("encoder")
    extractor.save_pretrained("encoder")
    return model, extractor


@pytest.mark.parametrize("kind", ["ast", "wav2vec2"])
def test_other_encoders_get_the_input_of_their_own_extractors(cli, example, kind):
    model, extractor = small_encoder(kind)
    sound = read_audio(example, RATE)[: 10 * RATE]
    with torch.no_grad():
        expected = model(**extractor(sound, sampling_rate=RATE, return_tensors="pt"))[0]
        found = load_encoder("encoder")(torch.from_numpy(sound)[None])
    if kind == "ast":
        expected = expected[:, 2:].unflatten(1, (12, 101)).mean(dim=1)
    assert (found - expected).abs().mean() < 0.01 * expected.abs().mean()


@pytest.mark.usefixtures("data")
def test_an_encoder_in_a_folder_is_fine_tuned(cli):
    before = small_encoder("wav2vec2")[0].feature_projection.projection.weight.detach().numpy()
    settings = {"loop.frozen": [], "loop.batch": 2}
    model = earmark.train("data", "model", start_from="encoder", steps=5, settings=settings)
    weights = load_file("model/weights.safetensors")
    moved = np.abs(weights["backbone.encoder.feature_projection.projection.weight"] - before).max()
    assert 1e-5 < moved < 1e-3  # Five steps at the low rate that suits pretrained weights.
    assert model.manifest.frame_samples == 640


@pytest.mark.usefixtures("data")
def test_an_encoder_runs_no_code_and_is_not_looked_up_unasked(cli):
    small_encoder("wav2vec2")
    config = json.loads(Path("encoder/config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}
    write("encoder/config.json", json.dumps(config))
    write("encoder/own.py", "open('ran', 'w')")
    status, _, err = cli("train", "data", "-o", "model", "--start-from", "encoder")
    assert status == 2 and "cannot be loaded" in err and not Path("ran").exists()
    assert "hf:OWNER/NAME" in cli("train", "data", "-o", "model", "--start-from", "a/typo").err
