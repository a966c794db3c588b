"""The published networks' settings, and the templates that their checkpoints are imported into.

After a change to these networks, `python -m earmark.networks.importing` makes the templates in the
package again.
"""

import math
import os
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from earmark.detection.catalogue import PUBLISHED
from earmark.detection.conversion import TEMPLATES
from earmark.detection.model import GRAPH, MANIFEST, WEIGHTS, fixed_windows, weights_header
from earmark.files import replacing
from earmark.networks.convolutional import CrnnSettings, MlpSettings
from earmark.networks.export import save_network
from earmark.networks.frontend import MelSettings
from earmark.networks.network import FrozenSettings, Network, NetworkSettings
from earmark.networks.pretrained import AtstSettings, BeatsSettings, MobileNetSettings

# The settings of each published network.

_DB = math.log(10) / 10  # One decibel of power as a level. One of magnitude is half of it.
_PLAIN = MelSettings(framing="centred", gain=1, first_bin=0, added=0, low_hz=0, mean=0, deviation=1)
_KALDI = replace(_PLAIN, window=400, fft=512, preemphasis=0.97, bands=128, scale="kaldi")
_ATST_MEL = replace(
    _PLAIN,
    window=1024,
    low_hz=60,
    floor=1e-5,
    ceiling=80 * _DB,
    span=80 * _DB,  # Under each clip's own peak. The authors' code takes the whole batch's.
    mean=(50.6842 - 79.6482) / 2 * _DB,
    deviation=(50.6842 + 79.6482) / 2 * _DB,
)
_BEATS_MEL = replace(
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
_MOBILE_MEL = replace(
    _KALDI, taper="symmetric hann", high_hz=7000, floor=1e-7, mean=-4.5, deviation=5
)
_CRNN_MEL = replace(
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
_MLP_MEL = replace(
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
    "fmn10-tf": NetworkSettings(16000, _MOBILE_MEL, MobileNetSettings(transformer_layers=2)),
    "frame-mn10": NetworkSettings(16000, _MOBILE_MEL, MobileNetSettings()),
    "frame-mn06": NetworkSettings(16000, _MOBILE_MEL, MobileNetSettings(scale=0.6)),
    "atst-f": NetworkSettings(16000, _ATST_MEL, AtstSettings()),
    "beats": NetworkSettings(16000, _BEATS_MEL, BeatsSettings()),
    "dcase2024": NetworkSettings(
        16000,
        _CRNN_MEL,
        CrnnSettings(),
        frozen=FrozenSettings(_BEATS_MEL, BeatsSettings(frames=None)),
        attention=True,
    ),
    "dcase2017": NetworkSettings(44100, _MLP_MEL, MlpSettings()),
}


# Templates, which `detection.conversion` fills.


def write_template(name: str, folder: Path, has_classes: bool = True) -> None:
    """Write a published network's model folder, with only the header of its weights file."""
    labels = PUBLISHED[name].labels if has_classes else ()
    save_network(Network(NETWORKS[name], len(labels)), folder, labels=labels, **fixed_windows(10))
    _, start = weights_header((folder / WEIGHTS).read_bytes())
    os.truncate(folder / WEIGHTS, start)


def pack_template(name: str, folder: Path = TEMPLATES) -> None:
    """Put a template into the package. Its files have no date, so it changes only when they do."""
    with tempfile.TemporaryDirectory() as scratch, replacing(folder / f"{name}.zip") as draft:
        write_template(name, Path(scratch))
        with zipfile.ZipFile(draft, "w") as archive:
            for file in (MANIFEST, GRAPH, WEIGHTS):
                content = Path(scratch, file).read_bytes()
                archive.writestr(zipfile.ZipInfo(file), content, zipfile.ZIP_LZMA)


if __name__ == "__main__":
    for published, facts in PUBLISHED.items():
        if not facts.needs_backbone:
            pack_template(published)
