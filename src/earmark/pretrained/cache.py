"""From a model's name to its folder: in the package, on the user's disk, or downloaded once."""

import hashlib
import importlib.util
import logging
import os
import tempfile
from pathlib import Path

from earmark.detection.manifest import GRAPH, MANIFEST, WEIGHTS
from earmark.errors import EarmarkError, missing_extra
from earmark.pretrained.catalogue import MICROSOFT_BEATS, PUBLISHED

BUILTIN = Path(__file__).parent.parent / "builtin"
_TRAIN_EXTRA = (
    "torch",
    "lightning_fabric",
    "onnxscript",
    "safetensors",
    "pooch",
    "codecarbon",
    "thop",
)
TIMEOUT_SECONDS = 30

log = logging.getLogger("earmark")


def need_train_extra(job: str) -> None:
    if not all(map(importlib.util.find_spec, _TRAIN_EXTRA)):
        raise missing_extra(job, "train")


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
            f"builtin, {', '.join(PUBLISHED)}."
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
    need_train_extra(f"The first use of {name}")
    import pooch
    from filelock import FileLock

    from earmark.pretrained.importing import import_model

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
        from earmark.networks.graphs import write_int8

        log.info("Making an 8-bit copy of the model. This is done once.")
        write_int8(folder, graph)
    return graph
