"""Settings that are stored in files. An unknown key is an error."""

import json
import tomllib
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from earmark.errors import EarmarkError
from earmark.files import writing


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    newest_format: ClassVar[int] = 1

    @classmethod
    def parse(cls, data: Any, where: object) -> Self:
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > cls.newest_format:
            raise EarmarkError(
                f"{where} has format version {version}, and this Earmark reads up to "
                f"{cls.newest_format}. Upgrade Earmark."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"])) or "the settings"
            value = "" if problem["type"] == "missing" else f" = {problem['input']!r:.60}"
            raise EarmarkError(f"{where}: {key}{value}: {problem['msg']}.") from None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a JSON file, or a TOML file by its extension."""
        path = Path(path)
        try:
            text = path.read_text(encoding="utf-8-sig")
            data = tomllib.loads(text) if path.suffix == ".toml" else json.loads(text)
        except (OSError, ValueError, RecursionError) as error:
            raise EarmarkError(f"{path} cannot be read: {error}.") from None
        return cls.parse(data, path)

    def changed(self, **changes: Any) -> Self:
        """A copy with the changes that are not None, checked like a file."""
        given = {key: value for key, value in changes.items() if value is not None}
        return self.parse(dict(self) | given, "Option")

    def save(self, path: str | Path) -> None:
        with writing(Path(path)) as file:
            file.write(self.model_dump_json(indent=2) + "\n")
