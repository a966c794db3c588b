"""Settings that are stored in files. An unknown key is an error."""

import json
import tomllib
from collections.abc import Mapping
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
        return cls.parse(read_settings(Path(path)), path)

    def changed(self, **changes: Any) -> Self:
        """A copy with the changes that are not None, checked like a file."""
        given = {key: value for key, value in changes.items() if value is not None}
        return self.parse(dict(self) | given, "Option")

    def save(self, path: str | Path) -> None:
        with writing(Path(path)) as file:
            file.write(self.model_dump_json(indent=2) + "\n")


def overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, except that one with another `name` replaces the one under it."""
    merged = dict(under)
    for key, value in over.items():
        below = merged.get(key)
        tables = isinstance(value, Mapping) and isinstance(below, Mapping)
        alike = tables and len({own["name"] for own in (value, below) if "name" in own}) < 2  # type: ignore[index, operator]
        merged[key] = overlaid(below, value) if alike else value  # type: ignore[arg-type]
    return merged


def with_changes(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `changes` may be dotted, as loop.batch is."""
    for key, value in changes.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = overlaid(settings, value)
    return dict(settings)


def read_settings(path: Path) -> Any:
    """A JSON file, or a TOML file by its extension."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise EarmarkError(f"{path} cannot be read: {error}.") from None


def parse_change(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else plain text."""
    key, equals, value = map(str.strip, text.partition("="))
    if not (key and equals):
        raise EarmarkError(f"Write {text!r} as KEY=VALUE, such as loop.batch=8.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
