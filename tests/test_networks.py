import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import RATE, bursts, loudness_model, write_audio

import earmark
from earmark import EarmarkError
from earmark.audio import read_audio
from earmark.detection.model import Profile, ensemble
from earmark.detection.published import BUILTIN
from earmark.detection.runtimes import OnnxRuntime
from earmark.jobs import in_threads
from earmark.networks.convolutional import ConvNetSettings, CrnnSettings
from earmark.networks.export import count_macs, load_network, save_network
from earmark.networks.frontend import LogMel, MelSettings, _mel_filters
from earmark.networks.importing import NETWORKS
from earmark.networks.network import FrozenSettings, Gate, Network, NetworkSettings, TorchRuntime
from earmark.networks.pretrained import AtstSettings, BeatsSettings, pooled
from earmark.recipes.submission import thop_macs

SOUND = torch.randn(3, RATE, generator=torch.Generator().manual_seed(0)) * torch.tensor(
    [[1], [1e-2], [1e-4]]
)
SMALL_BEATS = FrozenSettings(
    NETWORKS["beats"].front_end, BeatsSettings(width=32, layers=1, heads=2, frames=None)
)


TINY_CONVNET = ConvNetSettings(layers=((4, 2, 2),), width=8, dilations=(1,), contexts=((2,),))


def small_crnn(fusion):
    own = CrnnSettings(channels=(4,) * 7, units=4, fusion=fusion)
    return replace(NETWORKS["dcase2024"], architecture=own, frozen=SMALL_BEATS)


SMALL = {
    **{fusion: small_crnn(fusion) for fusion in ("pool1d", "interpolate", "frame")},
    "atst": replace(NETWORKS["atst-f"], architecture=AtstSettings(width=16, layers=1, heads=2)),
    "mlp": NETWORKS["dcase2017"],
    "convnet": NetworkSettings(architecture=TINY_CONVNET, gate=Gate()),
}


def built(settings, labels=3):
    torch.manual_seed(0)
    network = Network(settings, labels).eval()
    if labels:
        torch.nn.init.normal_(network.head.weight)
    return network


@pytest.mark.parametrize("name", SMALL)
def test_a_clip_is_the_same_in_a_batch_in_the_graph_and_after_loading(tmp_path, name):
    network = built(SMALL[name])
    profile = Profile(window=RATE / network.settings.sample_rate, hop=0.1)
    save_network(network, tmp_path, labels=list("abc"), offline=profile, live=profile)
    for weight in filter(torch.is_floating_point, network.state_dict().values()):
        weight.mul_(0.8).add_(0.02 * torch.rand_like(weight))  # The first graph is used again.
    save_network(network, tmp_path, labels=list("abc"), offline=profile, live=profile)
    with torch.no_grad():
        alone = torch.cat([network(clip[None])[0] for clip in SOUND]).numpy()
        assert load_network(tmp_path)(SOUND)[0].numpy() == pytest.approx(alone, abs=1e-4)
    assert OnnxRuntime(tmp_path / "model.onnx")(SOUND.numpy()) == pytest.approx(alone, abs=1e-3)


def test_a_backbone_without_classes_is_saved_but_cannot_detect(tmp_path):
    profile = Profile(window=1, hop=1)
    save_network(built(SMALL["atst"], 0), tmp_path, labels=[], offline=profile, live=profile)
    assert load_network(tmp_path)(SOUND)[1].shape == (3, 25, 16)
    with pytest.raises(EarmarkError, match="without classes"):
        earmark.load_model(tmp_path)


def test_the_fusions_align_frames_as_pytorch_does():
    frozen = torch.randn(2, 496, 5)
    means = torch.nn.functional.adaptive_avg_pool1d(frozen.mT, 156).mT
    nearest = torch.nn.functional.interpolate(frozen.mT, 156, mode="nearest-exact").mT
    assert torch.allclose(pooled(frozen, 156), means, atol=1e-6)
    assert torch.equal(built(SMALL["interpolate"]).backbone._aligned(frozen, 156), nearest)


def test_the_frozen_backbone_and_masked_classes_get_no_gradient():
    network = built(SMALL["pool1d"]).train()
    clip = network.clip_probabilities(*network(SOUND), torch.tensor([[True, True, False]] * 3))
    clip.sum().backward()
    assert not clip[:, 2].any() and not network.frozen.training
    assert all(parameter.grad is None for parameter in network.frozen.parameters())
    for layer in (network.head, network.attention):
        assert layer.weight.grad[:2].any() and not layer.weight.grad[2].any()


def test_the_2017_front_end_equals_an_fft_with_slaneys_filters():
    sound = SOUND[0].numpy().astype(float)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, 882, "reflect"), 1764)[::882]
    spectrum = np.abs(np.fft.rfft(frames * np.hamming(1765)[:-1], 2048))
    mels = np.linspace(0, 15 + 27 * np.log(22.05) / np.log(6.4), 42)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * np.log(6.4) / 27))
    hertz = np.arange(1025) * 44100 / 2048
    filters = [
        np.clip(np.minimum((hertz - a) / (b - a), (c - hertz) / (c - b)), 0, None) * 2 / (c - a)
        for a, b, c in zip(corners, corners[1:], corners[2:], strict=False)
    ]
    found = LogMel(NETWORKS["dcase2017"].front_end, 44100)(SOUND[:1])[0].numpy()
    assert found == pytest.approx(np.log(spectrum @ np.transpose(filters)), abs=1e-4)
    assert sum(p.numel() for p in built(SMALL["mlp"], 1).parameters()) == 201 * 50 + 51 * 50 + 51


def test_pytorch_batches_windows_across_files(builtin, example, tmp_path):
    sound = read_audio(example, RATE)
    for index in range(12):
        write_audio(
            tmp_path / f"{index}.wav", np.roll(sound, index * 9000)[: 48000 if index % 6 else 30000]
        )
    network, sizes = load_network(BUILTIN), []
    network.register_forward_pre_hook(
        lambda _, inputs: sizes.append(len(inputs[0])) or time.sleep(0.1)
    )
    batched = earmark.Model.load(BUILTIN, runtime=TorchRuntime(network, batch=4)).using(
        threshold=0.2
    )
    found, expected = batched.detect(tmp_path), builtin.using(threshold=0.2).detect(tmp_path)
    assert (sum(sizes), max(sizes)) == (12, 4)
    assert [event[:4] for event in found] == [event[:4] for event in expected]
    assert found.confidence == pytest.approx(expected.confidence, abs=1e-4)


def test_tf32_is_off_only_while_a_network_runs():
    switch, network, seen = torch.backends.cudnn.conv, built(SMALL["atst"]), []
    network.register_forward_pre_hook(lambda *_: seen.append(switch.fp32_precision))
    runtimes = [TorchRuntime(network) for _ in range(4)]
    list(in_threads(lambda runtime: runtime(SOUND.numpy()), runtimes * 2, threads=4))
    assert set(seen) == {"ieee"} and switch.fp32_precision == "tf32"


def test_a_failed_batch_fails_each_caller():
    runtime, errors = TorchRuntime(built(SMALL["atst"])), []

    def call():
        try:
            runtime(np.zeros((1, 3), np.float32))
        except RuntimeError as error:
            errors.append(error)

    threads = [threading.Thread(target=call) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join(10) for thread in threads]
    assert len(errors) == 4 and runtime(SOUND.numpy()).shape == (3, 25, 3)


def test_an_ensemble_takes_the_mean_of_logits_by_label(cli, example):
    def constant(labels, logits, **settings):
        model = loudness_model(**settings)
        manifest = model.manifest.changed(labels=labels)
        return earmark.Model(
            manifest, lambda x: np.tile(logits, (1, x.shape[1] // 640, 1)), model.decoder
        )

    joined = ensemble([constant(["a", "b"], [4, 1], variable=True), constant(["b", "a"], [-1, -2])])
    scores = joined.score(bursts(12, []), RATE)
    assert (scores["a"], scores["b"]) == (pytest.approx(1 / (1 + np.exp(-1))), pytest.approx(0.5))
    with pytest.raises(EarmarkError, match="same labels"):
        ensemble([joined, constant(["a"], [0])])
    with pytest.raises(EarmarkError, match="same sample rate"):
        ensemble([joined, constant(["a", "b"], [0, 0], frame=320)])
    assert cli("detect", example, "--model", "builtin", "--model", "builtin") == cli(
        "detect", example
    )


def test_thop_counts_the_convolutions_of_the_builtin_network():
    network = Network(NetworkSettings(), 58).eval()
    assert thop_macs(network, 60) == pytest.approx(count_macs(network), rel=0.02)


@pytest.mark.parametrize("sizes", [(512, 160, 512), (100, 34, 516), (400, 40, 512)])
@pytest.mark.parametrize("phase_length", [1, 10**6])
def test_any_front_end_equals_an_fft(monkeypatch, sizes, phase_length):
    window, hop, fft = sizes
    monkeypatch.setattr("earmark.networks.frontend._LONG_PHASE", phase_length)
    settings = MelSettings(window, hop, fft, gain=1, bands=20, first_bin=0, high_hz=8000)
    sound = np.pad(SOUND[0].numpy().astype(float), (window - hop) // 2, "edge")
    frames = np.lib.stride_tricks.sliding_window_view(sound, window)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1], fft)) ** 2
    expected = power @ _mel_filters(settings, np.fft.rfftfreq(fft, 1 / RATE))
    found = LogMel(settings, RATE).energies(SOUND[:1])[0].numpy()
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("hop", [0.04, 0.32, 3.6])
def test_live_scores_are_those_of_whole_windows(tmp_path, hop):
    """This network's context is shorter than a window, so not even the window's start matters."""
    offline, live = Profile(window=9, hop=9), Profile(window=5, hop=hop, look_ahead=0.08)
    network = built(NetworkSettings(architecture=TINY_CONVNET))
    save_network(network, tmp_path, labels=list("abc"), offline=offline, live=live)
    earmark.Decoder().save(tmp_path / "decoder-live.json")
    noise = np.random.default_rng(0).normal(0, 0.1, 9 * RATE + 123)
    sound = np.concatenate([noise, np.zeros(6 * RATE), noise])
    sliding = earmark.load_model(tmp_path, profile="live").score(sound, RATE)
    (tmp_path / "live-near.onnx").unlink()
    whole = earmark.load_model(tmp_path, profile="live").score(sound, RATE)
    assert sliding.values == pytest.approx(whole.values, abs=1e-5)


def test_a_graph_is_traced_once_and_needs_no_cache(tmp_path, monkeypatch):
    def save(name):
        windows = dict.fromkeys(("offline", "live"), Profile(window=1, hop=1))
        save_network(built(SMALL["mlp"]), tmp_path / name, labels=list("abc"), **windows)
        return (tmp_path / name / "model.onnx").read_bytes()

    first = save("first")
    with monkeypatch.context() as patch:
        patch.delattr("torch.onnx.export")
        assert save("again") == first
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "first/model.json/no folder"))
    assert len(save("uncached")) == len(first)
