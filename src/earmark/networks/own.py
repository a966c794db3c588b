"""Networks that Earmark did not design: a researcher's PyTorch module, or an ONNX file.

Such a network maps samples, (batch, samples), to embeddings, (batch, frames, width). A module may
have these attributes:

- `sample_rate`, by default 16,000.
- `window`, the seconds that it hears at once, by default 10.
- `labels`, if its output is not embeddings but their logits.

Its code is never saved. A model folder holds its ONNX graph, and training from that folder leaves
the graph frozen.
"""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.torch
import torch
from torch import Tensor, nn

from earmark import __version__
from earmark.decoding.decoder import UNTUNED
from earmark.detection.model import GRAPH, MANIFEST, WEIGHTS, Model, decoder_file, fixed_windows
from earmark.detection.runtimes import import_onnxruntime
from earmark.errors import EarmarkError
from earmark.files import digest, new_folder
from earmark.formats.text import read_text
from earmark.names import match_labels
from earmark.networks.export import describe, rewired
from earmark.networks.network import Network, NetworkSettings, OwnSettings, TorchRuntime
from earmark.settings import ProfileName

USUAL_RATE, USUAL_WINDOW = 16_000, 10.0
LONGEST_WINDOW = 2**26  # Samples.
INTERFACE = "map samples of the shape (batch, samples) to a tensor of (batch, frames, values)"


@dataclass(frozen=True)
class OwnNetwork:
    """A module, and what trying it showed."""

    module: nn.Module
    settings: NetworkSettings
    window: float
    labels: tuple[str, ...]

    @classmethod
    def of(cls, module: nn.Module) -> OwnNetwork:
        """It works on a copy, so the user's module stays as it is."""
        name = type(module).__name__
        rate = getattr(module, "sample_rate", USUAL_RATE)
        window = getattr(module, "window", USUAL_WINDOW)
        if isinstance(window, Tensor):  # That is the window of its STFT.
            window = USUAL_WINDOW
        labels = tuple(map(str, getattr(module, "labels", ())))
        probe = torch.from_numpy(_probe(rate, window))
        try:
            module = copy.deepcopy(module).cpu().eval()
            with torch.no_grad():
                output = module(probe).numpy()
        except Exception as error:  # The user's code can fail in every way.
            raise EarmarkError(f"{name} must {INTERFACE}, but: {error!s:.300}") from error
        return cls(module, _fitting(name, rate, probe.shape, output, labels), window, labels)

    def build(self, settings: NetworkSettings, labels: Sequence[str]) -> Network:
        """Put a head on it. The head begins by passing on the logits that it has already."""
        network = Network(settings, len(labels), self.module)
        assert network.head
        network.head.reset_parameters()  # From a head that says "absent", a GRU saturates.
        with torch.no_grad():
            for label, theirs in match_labels(labels, self.labels).items():
                row = labels.index(label)
                network.head.weight[row], network.head.bias[row] = 0, 0
                network.head.weight[row, self.labels.index(theirs)] = 1
        return network


def _probe(rate: Any, window: Any) -> np.ndarray:
    """Two windows of noise, one loud and one faint."""
    are_numbers = isinstance(rate, int) and isinstance(window, int | float)
    if not (are_numbers and rate >= 1000 and window <= 600 and 1 <= window * rate < LONGEST_WINDOW):
        raise EarmarkError(
            f"The sample rate is {rate!r:.20} and the window {window!r:.20}. Give a whole number "
            "of hertz from 1,000, and up to 600 seconds."
        )
    noise = np.random.default_rng(0).standard_normal((2, round(window * rate)), np.float32)
    return noise * np.array([[0.1], [0.001]], np.float32)


def _fitting(
    name: str, rate: int, given: Sequence[int], output: np.ndarray, labels: Sequence[str]
) -> NetworkSettings:
    """The settings of a network that made this `output` of samples of the shape `given`."""
    batch, length = given
    if output.ndim != 3 or len(output) != batch or not 0 < output.shape[1] <= length:
        raise EarmarkError(f"{name} must {INTERFACE}, but {tuple(given)} gives {output.shape}.")
    _, frames, width = output.shape
    if labels and (width != len(labels) or len(set(labels)) < len(labels)):
        raise EarmarkError(
            f"{name} gives the shape {output.shape}. The last must be the number of its labels, "
            f"which is {len(set(labels))}, and the frames must come before it."
        )
    if labels and output.std() and output.min() >= 0 and output.max() <= 1:
        raise EarmarkError(f"{name} seems to give probabilities. Leave out its last sigmoid.")
    # Padding adds a frame or takes one away. Failing that, the frames are spread over the window.
    counts = [count for count in (frames, frames - 1, frames + 1) if count and not length % count]
    stride = round(length / (counts or [frames])[0])
    return NetworkSettings(rate, None, OwnSettings(width=width, stride=stride))


# Detecting with a module.


def module_as_model(module: nn.Module, device: str, half: bool, profile: ProfileName) -> Model:
    own = OwnNetwork.of(module)
    if not own.labels:
        raise EarmarkError(
            f"To detect, {type(module).__name__} needs the attribute `labels`, and must give their "
            "logits. If it gives embeddings, train with it as start_from."
        )
    network = own.build(own.settings, own.labels)
    manifest = describe(network, labels=own.labels, **fixed_windows(own.window))
    return Model(manifest, TorchRuntime(network, device, half), UNTUNED, profile)


# ONNX files.


def import_onnx(
    file: Path, output: Path, given: str | None, rate: int | None, window: float | None
) -> None:
    """Make a model folder of an ONNX file. What is not given comes from its metadata."""
    labels = _listed(given) if given else []
    with new_folder(output) as draft:
        try:
            graph = onnx.load(file, format="protobuf")
            stated = {entry.key: entry.value for entry in graph.metadata_props}
            labels = labels or json.loads(stated.get("labels", "[]"))
            rate = rate or json.loads(stated["sample_rate"])
            window = window or _stated_window(graph, stated, rate)
            graph, outputs = _tried(graph, _probe(rate, window)[:1], bool(labels))
        except KeyError:
            raise EarmarkError(f"{file} does not state its sample rate. Give --rate.") from None
        except Exception as error:  # The errors of ONNX and its runtime share no narrower base.
            raise EarmarkError(f"{file} must {INTERFACE}, but: {error!s:.300}") from None
        shape = 1, round(window * rate)
        for name, values in outputs.items():
            settings = _fitting(file.name, rate, shape, values, labels if name == "logits" else ())
        frames = np.arange(shape[1] // settings.frame_samples).clip(max=values.shape[1] - 1)
        graph = rewired(graph, "embeddings", "logits", frames=frames)
        manifest = describe(
            Network(settings, 0, nn.Identity()),
            labels=labels,
            provenance={"earmark": __version__, "checkpoints": {file.name: digest(file)}},
            **fixed_windows(window),
        )
        weights = sum(int(np.prod(tensor.dims)) for tensor in graph.graph.initializer)
        manifest.changed(parameters=weights).save(draft / MANIFEST)
        (draft / GRAPH).write_bytes(graph.SerializeToString())
        safetensors.torch.save_file({}, draft / WEIGHTS)
        for profile in ("offline", "live"):
            UNTUNED.save(draft / decoder_file(profile))


def _listed(given: str) -> list[str]:
    """The labels in a file, one a line, or else in the text itself, with commas between them."""
    is_file = Path(given).is_file() or Path(given).suffix.lower() in (".txt", ".csv", ".tsv")
    names = read_text(Path(given)).splitlines() if is_file else given.split(",")
    if not (labels := [name.strip() for name in names if name.strip()]):
        raise EarmarkError(f"There is no label in {given!r}.")
    return labels


def _stated_window(graph: onnx.ModelProto, stated: dict[str, str], rate: int) -> float:
    """The length of the graph's input, or if that is open, the window of an Earmark export."""
    if length := graph.graph.input[0].type.tensor_type.shape.dim[-1].dim_value:
        return length / rate
    return json.loads(stated["offline"])["window"] if "offline" in stated else USUAL_WINDOW


def _tried(
    graph: onnx.ModelProto, samples: np.ndarray, has_labels: bool
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The graph with Earmark's names, and its logits and then its embeddings of the samples."""
    names = [output.name for output in graph.graph.output]
    logits = "logits" if "logits" in names else names[0]
    for node in graph.graph.node:
        if has_labels and node.op_type == "Sigmoid" and logits in node.output:
            logits = node.input[0]
    graph = rewired(graph, "embeddings" if "embeddings" in names else logits, logits)
    content = graph.SerializeToString()
    session = import_onnxruntime().InferenceSession(content, providers=["CPUExecutionProvider"])
    wanted = ["logits", "embeddings"] if has_labels else ["embeddings"]
    return graph, dict(zip(wanted, session.run(wanted, {"samples": samples}), strict=True))
