"""Writing files so that a reader never sees half of one, and a user's work is never replaced."""

import hashlib
import os
import secrets
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from earmark.errors import EarmarkError, some

type PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write a file or a folder at. It takes the place of `path` if all goes well."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # A pipe or a device.
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{_mark(path)}{secrets.token_hex(6)}.part")
    try:
        yield draft
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Like `replacing`, for a folder that must not hold anything yet."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise EarmarkError(f"{path} already exists. Choose a new folder, or remove it.")
    with replacing(path) as draft:
        draft.mkdir()
        yield draft
        if path.is_dir():  # Windows cannot rename onto an empty folder.
            path.rmdir()


def _open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    with replacing(path) as draft, _open_text(draft) as file:
        yield file


def refuse_to_replace(
    folder: Path, paths: Iterable[Path], may_go: Callable[[Path], bool], why: str
) -> None:
    if folder.exists() and not folder.is_dir():
        raise EarmarkError(f"{folder} is a file, but a folder is needed.")
    if kept := [path for path in paths if path.exists() and not may_go(path)]:
        raise EarmarkError(
            f"This would replace {some(kept)}, which {why}. Choose another folder, or move it away."
        )


class OutputFolder:
    """A folder of files, one a recording, whose names the user did not choose.

    People keep their own labels beside their audio under just such names, and correct ours. So a
    hidden journal lists the checksum of all that Earmark wrote, and only that is ever replaced.
    Beside each checksum is a key for what the file was made from, so that a job can go on.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder = folder
        self._journal = folder / ".earmark-outputs"
        self._lines = self._read()
        ours = {line.partition(" ")[0] for line in self._lines}
        why = "Earmark did not write or which was edited since"
        refuse_to_replace(folder, (folder / n for n in names), lambda p: _checksum(p) in ours, why)

    def _read(self) -> set[str]:
        exists = self._journal.exists()
        return set(self._journal.read_text("latin-1").splitlines()) if exists else set()

    def has(self, name: str, key: Callable[[], str]) -> bool:
        path = self.folder / name
        return path.is_file() and f"{_checksum(path)} {key()}" in self._lines

    @contextmanager
    def writing(self, name: str, key: str = "") -> Iterator[TextIO]:
        with replacing(self.folder / name) as draft:
            with _open_text(draft) as file:
                yield file
            with self._journal.open("a") as journal:
                journal.write(f"{_checksum(draft)} {key}\n")

    def tidy(self) -> None:
        """Sort the journal, so that it does not show how often a job was stopped."""
        if lines := self._read():
            remove_drafts([self._journal])
            with writing(self._journal) as file:
                file.writelines(f"{line}\n" for line in sorted(lines))


def remove_drafts(paths: Iterable[Path]) -> None:
    """The drafts of these files that a killed process left."""
    marks = defaultdict(set)
    for path in paths:
        marks[path.parent].add(_mark(path))
    for folder, own in marks.items():
        for draft in folder.glob(".*.part"):
            if draft.name[:9] in own and draft.is_file():
                draft.unlink(missing_ok=True)


def _mark(path: Path) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}"


def _checksum(path: Path) -> str:
    return digest(path)[:32]


def digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
