"""A model and its settings as plain values, which other processes can load alike."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from earmark import __version__
from earmark.api import load_model
from earmark.detection.manifest import GRAPH, WEIGHTS
from earmark.detection.model import Model
from earmark.errors import EarmarkError
from earmark.files import digest
from earmark.pretrained.cache import model_folder, published_name


@dataclass(frozen=True)
class Choice:
    models: tuple[str, ...]
    loading: tuple[tuple[str, Any], ...]  # The options of `load_model`...
    using: tuple[tuple[str, Any], ...]  # ...and of `Model.using`.
    expected: str | None = None

    def load(self) -> Model:
        model = load_model(self.models, **dict(self.loading)).using(**dict(self.using))
        if self.expected and self.identity(model) != self.expected:
            raise EarmarkError("A worker has another model or another release of Earmark.")
        return model

    def identity(self, model: Model) -> str:
        """A checksum of all that decides the results."""
        files = [digest(model_folder(name) / f) for name in self.models for f in (GRAPH, WEIGHTS)]
        described = model.manifest.model_dump(exclude={"provenance"}), model.profile, model.decoder
        facts = __version__, files, described, model.labels, self.loading
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def for_workers(self, model: Model) -> Choice:
        """With paths that do not depend on the folder that a process is in."""
        named = [name for name in self.models if name == "builtin" or published_name(name)]
        models = tuple(
            name if name in named else str(Path(name).absolute()) for name in self.models
        )
        using = tuple((k, v.absolute() if isinstance(v, Path) else v) for k, v in self.using)
        return replace(self, models=models, using=using, expected=self.identity(model))
