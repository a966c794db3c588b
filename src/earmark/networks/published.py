"""The published networks as settings."""

import math
from dataclasses import replace

from earmark.networks.atst import AtstSettings
from earmark.networks.beats import BeatsSettings
from earmark.networks.crnn import CrnnSettings
from earmark.networks.frontend import MelSettings
from earmark.networks.mlp import MlpSettings
from earmark.networks.mobilenet import MobileNetSettings
from earmark.networks.network import FrozenSettings, NetworkSettings

_DB = math.log(10) / 10  # One decibel of power as a level. One of magnitude is half of it.
_PLAIN = MelSettings(framing="centred", gain=1, first_bin=0, added=0, low_hz=0, mean=0, deviation=1)
_KALDI = replace(_PLAIN, window=400, fft=512, preemphasis=0.97, bands=128, scale="kaldi")

_ATST = replace(
    _PLAIN,
    window=1024,
    low_hz=60,
    floor=1e-5,
    ceiling=80 * _DB,
    span=80 * _DB,  # Under each clip's own peak. The authors' code takes the whole batch's.
    mean=(50.6842 - 79.6482) / 2 * _DB,
    deviation=(50.6842 + 79.6482) / 2 * _DB,
)
_BEATS = replace(
    _KALDI,
    taper="povey",
    framing="kaldi",
    gain=2**15,
    low_hz=20,
    high_hz=8000,
    floor=2**-23,
    mean=15.41663,
    deviation=13.11164,
)
_MOBILE = replace(_KALDI, taper="symmetric hann", high_hz=7000, floor=1e-7, mean=-4.5, deviation=5)
_CRNN = replace(
    _PLAIN,
    window=2048,
    hop=256,
    taper="symmetric hamming",
    magnitude=True,
    bands=128,
    high_hz=8000,
    floor=10**-2.5,
    ceiling=40 * _DB,
    min_max=True,
)
_MLP = replace(
    _PLAIN,
    window=1764,
    hop=882,
    fft=2048,
    taper="hamming",
    magnitude=True,
    bands=40,
    scale="slaney",
    high_hz=22050,
    added=2**-52,
)

NETWORKS = {
    "fmn10-tf": NetworkSettings(16000, _MOBILE, MobileNetSettings(transformer_layers=2)),
    "frame-mn10": NetworkSettings(16000, _MOBILE, MobileNetSettings()),
    "frame-mn06": NetworkSettings(16000, _MOBILE, MobileNetSettings(scale=0.6)),
    "atst-f": NetworkSettings(16000, _ATST, AtstSettings()),
    "beats": NetworkSettings(16000, _BEATS, BeatsSettings()),
    "dcase2024": NetworkSettings(
        16000, _CRNN, CrnnSettings(), FrozenSettings(_BEATS, BeatsSettings(frames=None)), True
    ),
    "dcase2017": NetworkSettings(44100, _MLP, MlpSettings()),
}
