"""Writing a network as a model folder, and reading it back. Nothing here is a pickle.

The weights are stored once, as safetensors. The ONNX graph points into that same file.
"""

import hashlib
import logging
import math
import warnings
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import safetensors.numpy
import safetensors.torch
import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from earmark.detection.model import (
    GRAPH,
    MANIFEST,
    WEIGHTS,
    Manifest,
    damaged,
    weights_header,
)
from earmark.detection.published import cache_folder, standalone_graph
from earmark.detection.runtimes import CONTEXT_GRAPH, NEAR_GRAPH, OnnxRuntime
from earmark.errors import EarmarkError
from earmark.files import digest, replacing
from earmark.networks.convolutional import ONNX_TRANSLATIONS
from earmark.networks.frontend import LogMel
from earmark.networks.network import Network, NetworkSettings

# By its window. The settings of a user's own network do not tell what it computes.
_own_graphs: WeakKeyDictionary[Network, dict[int, bytes]] = WeakKeyDictionary()


# From a model folder to a network, and back.


def network_settings(manifest: Manifest) -> NetworkSettings:
    stored = manifest.model_dump(include={field.name for field in fields(NetworkSettings)})
    try:
        return TypeAdapter(NetworkSettings).validate_python(stored)
    except ValueError as error:
        raise EarmarkError(f"{MANIFEST} describes no PyTorch network: {error!s:.300}") from None


def load_network(folder: Path) -> Network:
    manifest = Manifest.load(folder / MANIFEST)
    try:
        network = Network(network_settings(manifest), len(manifest.labels))
        network.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    except (OSError, SafetensorError) as error:
        raise damaged(folder / WEIGHTS, error) from None
    except (ValueError, RuntimeError) as error:
        raise EarmarkError(f"{folder} cannot be loaded in PyTorch: {error!s:.500}") from None
    return network.eval()


def describe(network: Network, **described: Any) -> Manifest:
    """`described` has what the network cannot know of itself: labels, profiles and provenance."""
    return Manifest(
        **asdict(network.settings),
        frame_samples=network.settings.frame_samples,
        variable_length=network.settings.variable_length,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        **described,
    )


def save_network(network: Network, folder: Path, **described: Any) -> Manifest:
    """Write the weights, the graph and the manifest. The keywords are those of `describe`."""
    settings, network = network.settings, network.cpu().eval()
    manifest = describe(network, **described)
    if isinstance(network.backbone, FrozenGraph):  # PyTorch cannot see into a graph to count.
        inside = network.backbone.manifest.parameters or 0
        manifest = manifest.changed(parameters=inside + (manifest.parameters or 0))
    else:
        seconds = min(10 if settings.front_end else math.inf, manifest.offline.window)
        manifest = manifest.changed(macs=count_macs(network, seconds))
    folder.mkdir(parents=True, exist_ok=True)
    weights = safetensors.torch.save(  # Copies, because it refuses tensors that share memory.
        {name: tensor.contiguous().clone() for name, tensor in network.state_dict().items()}
    )
    window = round(manifest.offline.window * settings.sample_rate)
    (folder / WEIGHTS).write_bytes(weights)
    (folder / GRAPH).write_bytes(graph := _graph(network, weights, window))
    if reach := settings.near_reach:
        _write_halves(onnx.load_from_string(graph), reach, folder)
    if not settings.front_end:
        _check_graph(network, folder / GRAPH, window)
    manifest.save(folder / MANIFEST)
    return manifest


def _graph(network: Network, weights: bytes, window: int) -> bytes:
    if isinstance(network.backbone, FrozenGraph):
        theirs = standalone_graph(network.backbone.folder)
        return rewired(theirs, "embeddings", head=network.head).SerializeToString()
    # Tracing takes seconds, and a graph holds no weights. So it is kept for the next export.
    if not network.settings.front_end:
        graphs = _own_graphs.setdefault(network, {})
        if window not in graphs:
            graphs[window] = _trace(network, weights, window)
        return graphs[window]
    if (path := _cached_graph(network.settings, weights, window)).is_file():
        return path.read_bytes()
    graph = _trace(network, weights, window)
    with suppress(EarmarkError), replacing(path) as draft:  # The cache may be read-only.
        draft.write_bytes(graph)
    return graph


def _cached_graph(settings: NetworkSettings, weights: bytes, window: int) -> Path:
    """Networks of one shape share a file, for as long as the code that traces them is the same."""
    code = torch.__version__, *map(digest, sorted(Path(__file__).parent.glob("*.py")))
    shape = settings, weights_header(weights), None if settings.variable_length else window
    name = hashlib.sha256(repr((code, shape)).encode()).hexdigest()[:32]
    return cache_folder() / "graphs" / f"{name}.onnx"


def _write_halves(graph: onnx.ModelProto, reach: int, folder: Path) -> None:
    """Cut the graph at the last batch norm of `ConvNet.near`."""
    nodes = graph.graph.node
    (cut,) = (n.output[0] for n in nodes if "backbone.collapse.1.running_mean" in n.input)
    for names in (names for node in nodes for names in (node.input, node.output)):
        names[:] = ["near" if name == cut else name for name in names]
    graph.graph.value_info.append(
        onnx.helper.make_tensor_value_info("near", onnx.TensorProto.FLOAT, [None] * 4)
    )
    extractor = onnx.utils.Extractor(graph)
    near = extractor.extract_model(["samples"], ["near"])
    onnx.helper.set_model_props(near, {"reach": str(reach)})
    (folder / NEAR_GRAPH).write_bytes(near.SerializeToString())
    context = extractor.extract_model(["near"], ["logits"])
    (folder / CONTEXT_GRAPH).write_bytes(context.SerializeToString())


@torch.no_grad()
def _check_graph(network: Network, graph: Path, window: int) -> None:
    """A user's code may do what tracing does not see, and the model would then be wrong."""
    samples = 0.1 * torch.randn(1, window, generator=torch.Generator().manual_seed(0))
    expected = network(samples)[1].numpy()
    found = OnnxRuntime(graph).embeddings(samples.numpy())
    if not np.abs(found - expected).max() <= 1e-3 + 0.01 * np.abs(expected).max():
        raise EarmarkError(
            "The network gives other values in ONNX than in PyTorch. In evaluation mode it must "
            "not be random, and must compute only with PyTorch's operations."
        )


def count_macs(network: Network, window: float = 10) -> int:
    """Count the multiply-accumulates of 10 s of audio, leaving out the front ends."""
    rate = network.settings.sample_rate
    samples = torch.zeros(1, round(window * rate))
    # The counter does not see into the fused kernels for attention.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(samples)
        whole = counter.get_total_flops()
        for module in network.modules():
            if isinstance(module, LogMel):
                module(samples)
        front_ends = counter.get_total_flops() - whole
    return round((whole - front_ends) / 2 * 10 / window)  # Each counts as two operations.


def _trace(network: Network, weights: bytes, window: int) -> bytes:
    from onnxscript import optimizer  # It takes a second to load.

    # Detection runs one window at a time. A user's code may well fix the batch's size in a graph.
    batch, dynamic = (2, {0: torch.export.Dim.AUTO}) if network.settings.front_end else (1, {})
    if network.settings.variable_length:
        dynamic[1], window = torch.export.Dim.AUTO, 100 * network.settings.frame_samples
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # PyTorch's own recurrent layers set this off.
    warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
    try:
        program = torch.onnx.export(
            network,
            (torch.zeros(batch, window),),
            dynamic_shapes=(dynamic,),
            input_names=["samples"],
            output_names=["logits", "embeddings"],
            custom_translation_table=ONNX_TRANSLATIONS,
            optimize=False,  # It would fold the weights into new ones. The runtime does that.
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        raise EarmarkError(f"The network cannot be exported to ONNX: {cause!s:.500}") from error
    assert program
    stored = set(network.state_dict())

    def may_fold(node: Any) -> bool | None:
        has_weights = any(value is not None and value.name in stored for value in node.inputs)
        return False if has_weights or node.op_type == "Transpose" else None

    # Settling types and shapes lets the runtime fuse more. Weights must stay as they are stored.
    optimizer.fold_constants(
        program.model,
        input_size_limit=8,
        output_size_limit=4096,
        should_fold=may_fold,
    )
    optimizer.remove_unused_nodes(program.model)
    graph = program.model_proto
    _clear_notes(graph)
    _point_at(graph, weights)
    return graph.SerializeToString()


def _clear_notes(graph: onnx.ModelProto) -> None:
    """An exporter notes source files' paths, which must not travel with a shared model."""
    parts: list[Any] = [graph, graph.graph, *graph.graph.node, *graph.graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def _point_at(graph: onnx.ModelProto, weights: bytes) -> None:
    """Replace the graph's copies of tensors by their place in the safetensors file."""
    index, start = weights_header(weights)
    for tensor in graph.graph.initializer:
        if tensor.name in index:
            begin, end = index[tensor.name]["data_offsets"]
            onnx.external_data_helper.set_external_data(tensor, WEIGHTS, start + begin, end - begin)
            tensor.ClearField("raw_data")


# A network that is known only by its graph.


class FrozenGraph(nn.Module):
    """The graph in a model folder, as a backbone that cannot learn."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.manifest = folder, Manifest.load(folder / MANIFEST)
        self.sample_rate, self.window = self.manifest.sample_rate, self.manifest.offline.window
        self._runtime = OnnxRuntime(folder / GRAPH)

    def forward(self, samples: Tensor) -> Tensor:
        rows = [self._runtime.embeddings(row[None]) for row in samples.cpu().numpy()]
        return torch.from_numpy(np.concatenate(rows)).to(samples.device)

    def __reduce__(self) -> tuple:  # A session can be neither copied nor sent to a process.
        return FrozenGraph, (self.folder,)


def rewired(
    theirs: onnx.ModelProto,
    embeddings: str,
    logits: str = "",
    *,
    head: nn.Linear | None = None,
    frames: np.ndarray | None = None,
) -> onnx.ModelProto:
    """Give a graph Earmark's input and outputs, which are its values of these names.

    A `head` makes new logits of the embeddings. With `frames`, only those rows are given.
    """
    graph = onnx.compose.add_prefix(theirs, "own/")  # So that no name is taken.
    _clear_notes(graph)
    nodes, constants = graph.graph.node, graph.graph.initializer
    node, tensor = onnx.helper.make_node, onnx.numpy_helper.from_array
    stored = {constant.name for constant in constants}
    inputs = [value.name for value in graph.graph.input if value.name not in stored]
    if len(inputs) != 1:
        raise ValueError(f"it has {len(inputs)} inputs")
    nodes.insert(0, node("Identity", ["samples"], inputs))
    outputs = {"embeddings": embeddings} | ({} if head else {"logits": logits})
    for ours, name in outputs.items():
        if frames is None:
            nodes.append(node("Identity", [f"own/{name}"], [ours]))
        else:
            constants.append(tensor(frames, f"{ours}.frames"))
            nodes.append(node("Gather", [f"own/{name}", f"{ours}.frames"], [ours], axis=1))
    if head:
        constants.append(tensor(head.weight.detach().numpy().T, "head.matrix"))
        constants.append(tensor(head.bias.detach().numpy(), "head.offset"))
        nodes.append(node("MatMul", ["embeddings", "head.matrix"], ["head.product"]))
        nodes.append(node("Add", ["head.product", "head.offset"], ["logits"]))

    def value(name: str, *shape: str) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape or None)

    del graph.graph.input[:], graph.graph.output[:]
    graph.graph.input.append(value("samples", "batch", "length"))
    graph.graph.output.extend([value("logits"), value("embeddings")])
    return graph
