"""From a model's name to the loaded model: the built-in one, a folder, or a published one."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from earmark.decoding.decoder import Decoder
from earmark.detection.catalogue import LICENCE, MICROSOFT_BEATS, PUBLISHED
from earmark.detection.features import Extractor
from earmark.detection.finder import FINDERS, FinderRuntime
from earmark.detection.model import (
    GRAPH,
    MANIFEST,
    WEIGHTS,
    Manifest,
    Model,
    Source,
    damaged,
    ensemble,
)
from earmark.detection.runtimes import OnnxRuntime, Runtime, import_onnxruntime
from earmark.errors import EarmarkError, need_train_extra
from earmark.files import PathLike, digest, replacing
from earmark.settings import ModelSettings, ProfileName

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.nn import Module

BUILTIN = Path(__file__).parent.parent / "builtin"
TIMEOUT_SECONDS = 30
log = logging.getLogger("earmark")
_BUILTIN = {
    "licence": "MIT, with credits for its training audio in credits.tsv",
    "source": "trained by this project, and shipped in the package",
}


# From a model's name to its folder: in the package, on the user's disk, or downloaded once.


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("EARMARK_CACHE") or user_cache_path("earmark"))


def published_name(model: object) -> str | None:
    """Only a string is a name. A folder that is called like one is written ./name."""
    name = model.lower().replace("_", "-") if isinstance(model, str) else None
    return name if name in PUBLISHED else None


def local_folder(model: str | os.PathLike[str]) -> Path | None:
    """The model's folder, or None for a published model that is not in the cache yet."""
    if name := published_name(model):
        return folder if ((folder := cache_folder() / name) / MANIFEST).is_file() else None
    folder = BUILTIN if model == "builtin" else Path(model)
    if not (folder / MANIFEST).is_file():
        raise EarmarkError(
            f"There is no model {str(model)!r}. Give a folder that holds {MANIFEST}, or one of "
            f"builtin, {', '.join(PUBLISHED)}. To train from Hugging Face, write hf:OWNER/NAME."
        )
    return folder


def model_folder(model: str | os.PathLike[str]) -> Path:
    return local_folder(model) or _download(str(published_name(model)))


def _download(name: str) -> Path:
    facts, folder = PUBLISHED[name], cache_folder() / name
    by_hand = f"Download {facts.address} by hand, and run: earmark models import {name} FILE"
    if facts.needs_backbone:
        raise EarmarkError(
            f"{name} comes in two files. Unpack the .ckpt file from {facts.address}, get "
            f"{MICROSOFT_BEATS}, and run: earmark models import {name} FILE --backbone FILE"
        )
    import pooch
    from filelock import FileLock

    from earmark.detection.conversion import import_model

    file_name = facts.address.rpartition("/")[2]
    mirror = os.environ.get("EARMARK_MODEL_MIRROR")
    address = f"{mirror.rstrip('/')}/{file_name}" if mirror else facts.address
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryDirectory() as scratch:
        if local_folder(name):  # Another process did it while this one waited.
            return folder
        log.info("Downloading %s", address)
        pooch.get_logger().setLevel(logging.ERROR)
        downloader = pooch.HTTPDownloader(chunk_size=1 << 20, timeout=TIMEOUT_SECONDS)
        try:
            file = pooch.retrieve(address, facts.sha256, file_name, scratch, downloader=downloader)
            import_model(name, Path(file), folder, needs_classes=True)
        except (OSError, ValueError) as error:
            raise EarmarkError(f"Getting {name} failed: {error!s:.400} {by_hand}") from None
    return folder


def int8_graph(folder: Path) -> Path:
    """The model's graph with 8-bit weights, made the first time and kept in the cache."""
    files = [(folder / name).stat() for name in (GRAPH, WEIGHTS)]
    identity = repr((folder.resolve(), [(file.st_size, file.st_mtime_ns) for file in files]))
    graph = cache_folder() / "int8" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.onnx"
    if not graph.is_file():
        need_train_extra("The first use of int8")
        log.info("Making an 8-bit copy of the model. This is done once.")
        write_int8(folder, graph)
    return graph


def load_model(
    model: "PathLike | Sequence[PathLike] | Module" = "builtin",
    *,
    device: str = "cpu",
    runtime: Literal["onnx", "torch"] | None = None,
    precision: Literal["float32", "half", "int8"] | None = None,
    profile: ProfileName = "offline",
) -> Model:
    """Load a model by its name or its folder. A list of those gives an ensemble.

    A published model is downloaded the first time that it is named. The CPU runs ONNX Runtime in
    float32, and any other `device` runs PyTorch in half precision, unless `runtime` and
    `precision` say otherwise. The `live` profile has windows and a decoder for audio as it comes.

    A `torch.nn.Module` of your own, with `labels`, is a model too. It runs in PyTorch.
    """
    is_module = hasattr(model, "state_dict")  # Asking PyTorch would mean importing it.
    needs_torch = is_module or device != "cpu" or precision == "half"
    runtime = runtime or ("torch" if needs_torch else "onnx")
    precision = precision or ("float32" if device.startswith("cpu") else "half")
    if profile not in ("offline", "live"):
        raise EarmarkError(f"There is no profile {profile!r}. Choose offline or live.")
    runs_onnx = runtime == "onnx" and device == "cpu" and precision in ("float32", "int8")
    runs_torch = runtime == "torch" and precision in ("float32", "half")
    if not (runs_onnx or runs_torch):
        raise EarmarkError(
            f"{runtime} cannot run in {precision} on {device}. onnx runs float32 or int8 on the "
            "cpu, and torch runs float32 or half on any device."
        )
    if runs_torch:
        need_train_extra(f"Running PyTorch on {device!r}")
    if is_module and runs_torch:
        from earmark.networks.own import module_as_model

        return module_as_model(cast("Module", model), device, precision == "half", profile)
    names: Sequence[Any] = model if isinstance(model, list | tuple) else [model]
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise EarmarkError(
                f"A {type(name).__name__} is no model's name or folder. A module of your own runs "
                "only by itself, and in PyTorch."
            )
        local_folder(name)  # An error names the model as it was given.
    return load_source(Source(tuple(map(_portable, names)), device, runtime, precision, profile))


def _portable(model: PathLike) -> str:
    """A name, or a path that does not depend on the folder that a process is in."""
    is_name = model == "builtin" or published_name(model)
    return str(model if is_name else Path(model).absolute())


def load_source(source: Source) -> Model:
    members = []
    for folder in map(model_folder, source.models):
        runtime: Runtime | None = None
        if (folder / FINDERS).exists():
            runtime = _finder_runtime(folder, source)
        elif source.runtime == "torch":
            from earmark.networks.export import load_network
            from earmark.networks.network import TorchRuntime

            runtime = TorchRuntime(load_network(folder), source.device, source.precision == "half")
        elif source.precision == "int8":
            runtime = OnnxRuntime(int8_graph(folder))
        members.append(Model.load(folder, source.profile, runtime))
    model = ensemble(members)
    model.source = source
    return model


def _finder_runtime(folder: Path, source: Source) -> Runtime:
    """A model from `find` has another model's network, and its own finders in place of a head."""
    if (source.runtime, source.precision) != ("onnx", "float32"):
        raise EarmarkError(f"{folder} is from `earmark find`, and runs only in float32 on the CPU.")
    manifest = Manifest.load(folder / MANIFEST)
    described = Manifest.parse(manifest.architecture.get("embeddings"), folder / MANIFEST)
    network = Model(described, OnnxRuntime(folder / GRAPH), Decoder())
    network.threads = 1
    extractor = Extractor(network, manifest.sample_rate, manifest.architecture.get("width"))
    return FinderRuntime(folder / FINDERS, len(manifest.labels), extractor)


def fingerprint(source: Source) -> tuple[str, ...]:
    """The checksums of a model's networks, and how they are run."""
    files = (
        model_folder(name) / file for name in source.models for file in (GRAPH, WEIGHTS, FINDERS)
    )
    return (
        *map(digest, filter(Path.exists, files)),
        source.device,
        source.runtime,
        source.precision,
    )


def configured_model(settings: ModelSettings) -> Model:
    """The model that a job's settings ask for."""
    running = settings.model_dump(include={"device", "runtime", "precision", "profile"})
    model = settings.model
    if not isinstance(model, Model):
        model = load_model(model, **running)
    return model.using(
        labels=settings.labels,
        threshold=settings.threshold,
        decoder=settings.decoder,
        **settings.model_dump(include={"hop", "stitch"}),
    )


# What `earmark models` tells about a model, without downloading it.


def describe(model: str) -> dict[str, Any]:
    if (folder := local_folder(model)) is None:
        facts = PUBLISHED[str(published_name(model))]
        labels, parameters, macs = facts.labels, facts.parameters, facts.macs
        size = 4 * facts.parameters
        origin = {"licence": LICENCE, "source": facts.address, "published": facts.score}
    else:
        manifest = Manifest.load(folder / MANIFEST)
        labels, parameters, macs = manifest.labels, manifest.parameters or 0, manifest.macs or 0
        size = sum(file.stat().st_size for file in folder.iterdir())
        origin = _BUILTIN if folder == BUILTIN else manifest.provenance
    return {
        "name": model,
        "folder": folder and str(folder),
        "classes": len(labels),
        "megabytes": round(size / 1e6, 1),
        "parameters": parameters,
        "macs": macs,
        **{key: origin.get(key) for key in ("licence", "source", "published")},
        "labels": labels,
    }


# Other forms of a model's ONNX graph: in one file, and with 8-bit weights. They need the train
# extra, but not PyTorch.


def standalone_graph(folder: Path) -> ModelProto:
    """The graph with its weights inside, and what is needed to use it in its metadata."""
    import onnx
    import safetensors.numpy

    if (folder / FINDERS).exists():
        raise EarmarkError(f"{folder} is from `earmark find`, which is more than an ONNX graph.")
    try:
        weights = safetensors.numpy.load_file(folder / WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(folder / WEIGHTS, error) from None
    OnnxRuntime(folder / GRAPH)  # A graph that was cut off may still parse.
    # ONNX's own loader refuses weights behind a link, which is how some installers place them.
    graph = onnx.load(folder / GRAPH, load_external_data=False)
    for tensor in graph.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    facts = {"labels", "sample_rate", "frame_samples", "variable_length", "offline"}
    stated = Manifest.load(folder / MANIFEST).model_dump(include=facts)
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in stated.items()})
    return graph


def write_standalone(folder: Path, output: Path) -> None:
    graph = standalone_graph(folder)
    with replacing(output) as draft:
        draft.write_bytes(graph.SerializeToString())


def write_int8(folder: Path, output: Path) -> None:
    """Quantise the linear layers, which helps transformers and not convolutional networks."""
    onnxruntime = import_onnxruntime()
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as scratch, replacing(output) as draft:
        whole, folded = Path(scratch, "whole.onnx"), str(Path(scratch, "folded.onnx"))
        write_standalone(folder, whole)
        # The quantiser looks for constant matrices, so their transposes must be folded first.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = folded
        options.log_severity_level = 4
        onnxruntime.InferenceSession(whole, options, ["CPUExecutionProvider"])
        before = logging.root.manager.disable
        logging.disable(logging.WARNING)  # It advises on the root logger.
        try:
            # Seven bits, because processors without VNNI overflow with eight.
            quantize_dynamic(folded, draft, ["MatMul"], per_channel=True, reduce_range=True)
        finally:
            logging.disable(before)
