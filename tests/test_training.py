import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RATE, bursts, write, write_audio

import earmark
from earmark.networks.folder import load_network
from earmark.networks.frontend import LogMel, MelSettings
from earmark.pretrained.cache import BUILTIN
from earmark.recipes import find_recipe
from earmark.synthesis import effects
from earmark.synthesis.activity import as_events, loud_spans
from earmark.synthesis.bank import Bank, Clip
from earmark.synthesis.scenes import SceneSettings, mix_scene
from earmark.training.losses import clip_loss, frame_loss
from earmark.training.sources import SceneSource

PITCH = {"low": 300, "high": 3000}
CLIPS = [
    Clip(bursts(1.5, [(0.2, 1.0)], hertz=hertz * (1 + take / 40)), (label,), f"{label}{take // 2}")
    for label, hertz in PITCH.items()
    for take in range(8)
]
BANK = Bank(
    CLIPS, [Clip(effects.noise(RATE, RATE, np.random.default_rng(0)), ("low",), "bed")], RATE
)
RECIPE = """
scenes = { seconds = 2.0, events = [1, 2] }
loop = { steps = 120, batch = 8, learning_rate = 0.02 }
validation = { count = 12, scenes = { seconds = 5.0, events = [1, 2] } }
[network]
front_end = { bands = 16 }
architecture = { layers = [[8, 2, 2], [8, 2, 2]], width = 16, dilations = [1], contexts = [[2]] }
"""


def test_the_labelling_rule():
    sound = bursts(3, [(0.2, 0.3), (1, 1.4), (1.5, 2)]) + 0.02 * bursts(3, [(2.5, 3)])
    spans, level = loud_spans(sound, RATE)
    assert np.array(as_events(spans)) == pytest.approx(np.array([(0.2, 0.45), (1, 2)]))
    assert level == pytest.approx(0.5 / 2**0.5, rel=0.01)
    assert loud_spans(np.zeros(100, np.float32), RATE) == ([], 0)


def test_a_change_of_speed_moves_pitch_and_length():
    faster = effects.vary(bursts(1, [(0, 1)], hertz=1000), np.random.default_rng(0), 1.25, 0)
    assert len(faster) == pytest.approx(RATE / 1.25, rel=0.02)
    assert np.abs(np.fft.rfft(faster, RATE)).argmax() == pytest.approx(1250, rel=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_a_scenes_labels_say_where_its_sound_is(seed):
    settings = SceneSettings(silent_share=1, room_share=0, microphone_share=0, level_db=(-10, 10))
    scene = mix_scene(BANK, settings, np.random.default_rng(seed))
    assert len(scene.samples) == 8 * RATE and np.abs(scene.samples).max() <= 1
    spans = [span for own in scene.events.values() for span in own]
    labelled = bursts(8, spans) != 0
    assert (scene.samples[~labelled] ** 2).sum() <= 0.01 * (scene.samples**2).sum()
    assert all(
        effects.rms(scene.samples[int(a * RATE) : int(b * RATE) + 1]) > 1e-3 for a, b in spans
    )


def test_sources_are_held_out_whole_and_the_cache_is_exact(tmp_path):
    BANK.save(tmp_path)
    training, held_out = Bank.load(tmp_path).split(0.25)
    assert not {c.source for c in training.events} & {c.source for c in held_out.events}
    assert (len(training.events), len(held_out.events), held_out.labels) == (12, 4, ("high", "low"))
    first, again = (
        SceneSource(b, SceneSettings(), 640, 9, 0)[7] for b in (BANK, Bank.load(tmp_path))
    )
    assert np.array_equal(first.samples, again.samples)


def test_what_a_background_may_hold_gets_no_gradient():
    settings = replace(SceneSettings(), silent_share=0, noise_share=0, empty_share=1)
    example = SceneSource(BANK, settings, 640, 1, 0)[0]
    _, frames, clips, known = (torch.tensor(array)[None] for array in example)
    logits = torch.zeros(frames.shape, requires_grad=True)
    (frame_loss(logits, frames, known, 3) + clip_loss(logits, clips, known)).backward()
    assert logits.grad[..., BANK.labels.index("high")].all()
    assert not logits.grad[..., BANK.labels.index("low")].any()


def test_the_front_end_is_a_log_mel_spectrogram():
    front_end = LogMel(MelSettings(mean=0, deviation=1), RATE)
    sound = torch.tensor(bursts(1, [(0.5, 1)], hertz=1000) * 2)[None]
    mel = front_end(sound)[0]
    assert mel.shape == (100, 64)
    assert mel[70].exp().sum() == pytest.approx(1.5, rel=0.01)  # A Hann window is 1.5 bins wide.
    assert mel[:48] == pytest.approx(np.log(1e-10))
    assert front_end(sound + 0.5)[0, :48] == pytest.approx(np.log(1e-10), abs=0.01)


def test_the_loop_needs_no_decoder_and_no_table_library():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['av', 'soxr', 'numba', 'onnxruntime']));"
        "import earmark.training.loop, earmark.training.sources"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_builtin_model_was_made_by_its_recipe(builtin):
    stored = builtin.manifest.provenance["recipe"]
    recipe = find_recipe("builtin")
    assert recipe.model_dump(mode="json", include=set(stored)) == stored
    assert recipe.network == load_network(BUILTIN).settings
    assert (recipe.offline, recipe.live) == (builtin.manifest.offline, builtin.manifest.live)


@pytest.fixture
def data(cli):
    for index, clip in enumerate(CLIPS):
        write_audio(f"data/bank/{clip.labels[0]}/{index}.wav", clip.samples)
    write("tiny.toml", RECIPE)


def test_a_model_learns_and_detects(cli, data):
    torch.set_num_threads(1)  # So small a network is slower on several.
    status, out, err = cli("train", "data", "-o", "model", "--recipe", "tiny.toml")
    assert status == 0 and "psds1_macro" in out, err
    sound = 0.2 * (bursts(6, [(1, 1.8)], hertz=310) + bursts(6, [(4, 4.8)], hertz=3100))
    events = earmark.detect(sound, RATE, model="model")
    assert list(events.label) == ["low", "high"]
    assert np.array([events.onset, events.offset]) == pytest.approx(
        np.array([[1, 4], [1.8, 4.8]]), abs=0.1
    )
    assert str(Path(earmark.__file__).parent).encode() not in Path("model/model.onnx").read_bytes()
    assert "already exists" in cli("train", "data", "-o", "model", "--recipe", "tiny.toml").err


def test_mistakes_stop_training_before_it_starts(cli, data):
    command = ("train", "data", "-o", "model", "--recipe")
    assert "loop.stepz" in cli(*command, write("typo.toml", "[loop]\nstepz = 3")).err
    assert "no recipe" in cli(*command, "other").err
    write_audio("data/bank/rare/only.wav", CLIPS[0].samples)
    assert "'rare' need clips from more sources" in cli(*command, "tiny.toml").err
    assert not Path("model").exists()
