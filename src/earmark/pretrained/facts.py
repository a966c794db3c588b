"""What `earmark models` tells about a model, without downloading it."""

from typing import Any

from earmark.detection.manifest import MANIFEST, Manifest
from earmark.pretrained.cache import BUILTIN, local_folder, published_name
from earmark.pretrained.catalogue import LICENCE, PUBLISHED

_BUILTIN = {
    "licence": "MIT, with credits for its training audio in MODEL_CARD.md",
    "source": "trained by this project, and shipped in the package",
}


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
