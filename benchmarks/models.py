"""The published models on ten minutes of audio, with stand-in weights, which cost the same.

    python benchmarks/models.py [NAME...]

The baseline is the same network in plain PyTorch, a window at a time, as the authors run theirs. It
has no time for starting up, reading or decoding. Their own code's stated time is shown too.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import DATA, EARMARK, run, timed, write_wav

import earmark
from earmark.detection.catalogue import PUBLISHED
from earmark.networks.export import load_network

AUTHORS_MS = {"frame-mn06": 38, "frame-mn10": 53, "fmn10-tf": 59, "atst-f": 348, "beats": 761}
WINDOWS = 119  # At a hop of 5 s.


def report(name, network, job, repeats, note=""):
    """The job and the baseline take turns, so a slow minute slows both."""
    with torch.inference_mode():
        rounds = [(timed(network, 3 * repeats), timed(job, 1) / WINDOWS) for _ in range(repeats)]
    plain, ours = 1000 * np.median(rounds, axis=0)
    ratios = f"{plain / ours:5.2f}x PyTorch, {AUTHORS_MS[name.split()[0]] / ours:5.2f}x as stated"
    print(f"{name:22} {ours:6.1f} ms a window, {ratios} {note}", flush=True)


with tempfile.TemporaryDirectory() as temporary:
    folder, checkpoints = Path(temporary), DATA / "checkpoints"
    audio = write_wav(folder / "audio.wav", 600)
    for name in sys.argv[1:] or AUTHORS_MS:
        stem = Path(PUBLISHED[name].address).stem
        seeded = [checkpoints / "seeded.py", checkpoints / f"{stem}.json", folder / "a.pt"]
        subprocess.run([sys.executable, *seeded], check=True)
        run(*EARMARK, "models", "import", name, folder / "a.pt", "-o", model := folder / name)
        is_large = PUBLISHED[name].macs > 1e10
        network = partial(load_network(model), torch.randn(1, 160_000))
        repeats = 1 if is_large else 5
        report(f"{name} call", network, partial(earmark.load_model(model).score, audio), repeats)
        if not is_large:
            # Stand-in weights hear everything. With a real model, few scores pass the threshold.
            command = [*EARMARK, "detect", audio, "--model", model, "--threshold", "0.99"]
            report(f"{name} command", network, partial(run, *command), repeats)
        if is_large or name == "fmn10-tf":
            small = earmark.load_model(model, precision="int8")
            exact, rough = (
                m.score(checkpoints / "probe.wav").values
                for m in (earmark.load_model(model), small)
            )
            error = np.abs(exact - rough)
            note = (
                f"probabilities differ by {error.mean():.3f} on average, {error.max():.3f} at most"
            )
            report(f"{name} call, int8", network, partial(small.score, audio), repeats, note)
