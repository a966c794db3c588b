"""A PyTorch network into a model folder and out of it. Nothing here is a pickle."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
import safetensors.torch
import torch
from pydantic import TypeAdapter

from earmark.detection.manifest import GRAPH, MANIFEST, WEIGHTS, Manifest
from earmark.networks.network import Network, NetworkSettings


def describe(network: Network, **fields: Any) -> Manifest:
    """The manifest of `network`, given the fields that it cannot know: labels and profiles."""
    settings = network.settings
    return Manifest(
        sample_rate=settings.sample_rate,
        frame_samples=settings.frame_samples,
        variable_length=True,
        front_end=asdict(settings.front_end),
        architecture={"name": "convnet", **asdict(settings.architecture)},
        **fields,
    )


def load_network(folder: Path) -> Network:
    manifest = Manifest.load(folder / MANIFEST)
    fields = manifest.model_dump(include={"sample_rate", "front_end", "architecture"})
    network = Network(TypeAdapter(NetworkSettings).validate_python(fields), len(manifest.labels))
    network.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    return network.eval()


def save_network(network: Network, manifest: Manifest, folder: Path) -> None:
    """Write the manifest, the weights, and a graph that reads those same weights."""
    folder.mkdir(parents=True, exist_ok=True)
    manifest.save(folder / MANIFEST)
    state = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    weights = safetensors.torch.save(state)
    (folder / WEIGHTS).write_bytes(weights)
    graph = _export(network)
    _point_at(graph, weights)
    (folder / GRAPH).write_bytes(graph.SerializeToString())


def _export(network: Network) -> onnx.ModelProto:
    frame = network.settings.frame_samples
    dynamic = torch.export.Dim.AUTO
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.cpu().eval(),
            (torch.zeros(2, 100 * frame),),
            dynamo=True,
            dynamic_shapes=({0: dynamic, 1: dynamic},),
            input_names=["samples"],
            output_names=["logits", "embeddings"],
            optimize=False,  # It would fold the weights into new ones. The runtime does that.
            verbose=False,
        )
    assert program
    graph = program.model_proto
    # The exporter notes source files' paths, which must not travel with a shared model.
    parts: list[Any] = [graph, graph.graph, *graph.graph.node, *graph.graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
    return graph


def _point_at(graph: onnx.ModelProto, weights: bytes) -> None:
    """Replace the graph's copies of tensors by their place in the safetensors file."""
    start = 8 + int.from_bytes(weights[:8], "little")
    index = json.loads(weights[8:start])
    for tensor in graph.graph.initializer:
        if tensor.name in index:
            begin, end = index[tensor.name]["data_offsets"]
            onnx.external_data_helper.set_external_data(tensor, WEIGHTS, start + begin, end - begin)
            tensor.ClearField("raw_data")
