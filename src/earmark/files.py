"""Writing files so that a reader never sees half of one, and a user's work is never replaced."""

import errno
import hashlib
import os
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, TextIO, cast
from urllib.parse import quote, unquote

from earmark.errors import EarmarkError, some
from earmark.names import has_audio_suffix, recording_beside

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
JOURNAL = ".earmark-outputs"


type PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write a file or a folder at. It takes the place of `path` if all goes well."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # A pipe or a device.
        yield path
        return
    real = path.resolve()
    draft = real.with_name(f"{_mark(real)}{os.urandom(6).hex()}.part")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(path, error) from None
    try:
        yield draft
        if real.is_file():
            shutil.copymode(real, draft)
        draft.replace(real)
    except OSError as error:
        if error.errno in _NO_ROOM or draft.name in str(error.filename):
            raise _cannot_write(path, error) from None
        raise
    finally:
        _remove(draft)


def _cannot_write(path: Path, error: OSError) -> EarmarkError:
    return EarmarkError(f"{path} cannot be written: {error.strerror}.")


@contextmanager
def new_folder(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Like `replacing`, for a folder that must not hold anything yet unless `overwrite` is set."""
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise EarmarkError(f"{path} already exists. Choose a new folder, or remove it.")
    remove_drafts([path.resolve()])
    with replacing(path) as draft:
        draft.mkdir()
        witness = draft / ".draft"  # It is gone if a later run took this draft for a dead one's.
        witness.touch()
        yield draft
        if not witness.exists():
            raise EarmarkError(f"Another run began to write {path}. Give each a folder of its own.")
        witness.unlink()
        if overwrite:
            shutil.rmtree(path.resolve())
        elif path.is_dir():  # Windows cannot rename onto an empty folder.
            path.rmdir()


def open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    with replacing(path) as draft, open_text(draft) as file:
        yield file


def remove_drafts(paths: Iterable[Path]) -> None:
    """The drafts of these files and folders that a killed process left."""
    marks = defaultdict(set)
    for path in paths:
        marks[path.parent].add(_mark(path))
    for folder, wanted in marks.items():
        for draft in folder.glob(".*.part"):
            if draft.name[:9] in wanted:
                _remove(draft)


def _remove(draft: Path) -> None:
    with suppress(OSError):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()


def _mark(path: Path) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}"


def file_state(path: Path) -> tuple[int, ...]:
    """Return what changes when a file does, without reading it. A pipe is never the same twice."""
    if not path.is_file():
        return (time.time_ns(),)
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


# Earmark's own files: which ones it wrote, and so which ones it may replace.
#
# People keep their own labels under the very names that Earmark writes to, and they correct its
# files. What a file holds cannot tell the two apart. So a hidden journal in the file's folder, or
# in one above it, lists the name and the checksum of each file that Earmark wrote.


type Kind = Literal["detections", "labels", "scores", "other"]


class Entry(NamedTuple):
    """One line of a journal. Those of Earmark 0.3.0 end after the key."""

    checksum: str
    key: str = ""  # For what the file was made from, so that a stopped job can go on.
    kind: str = ""
    name: str = ""


class Journals:
    """What the journals say about files. Each journal is read once."""

    def __init__(self) -> None:
        self._above: dict[Path, list[dict[str, list[Entry]]]] = {}

    def entries(self, path: Path) -> list[Entry]:
        """The lines about this file as it is now. An edited file has none."""
        if not path.is_file():
            return []
        path = path.resolve()
        listed = [
            entry
            for journal in self._at_or_above(path.parent)
            for name in (_listed_name(path), "")
            for entry in journal.get(name, ())
        ]
        checksum = _checksum(path) if listed else None
        return [entry for entry in listed if entry.checksum == checksum]

    def kind(self, path: Path) -> Kind | None:
        """What Earmark wrote into the file, or None if it is anyone else's work."""
        entries = self.entries(path)
        if not entries:
            return None
        return cast(Kind, entries[-1].kind) or ("detections" if entries[-1].key else "labels")

    def note_on(self, path: Path) -> str | None:
        """The note that was left with the file, if it is unedited."""
        keys = [entry.key for entry in self.entries(path)]
        journals = self._at_or_above(path.resolve().parent)
        notes = [entry for journal in journals for key in keys for entry in journal.get(key, ())]
        return next((unquote(entry.key) for entry in notes if entry.kind == "note"), None)

    def _at_or_above(self, folder: Path) -> list[dict[str, list[Entry]]]:
        if folder not in self._above:
            higher = [] if folder.parent == folder else self._at_or_above(folder.parent)
            by_name = defaultdict(list)
            for line in _lines(folder / JOURNAL):
                entry = Entry(*line.split(" ")[:4])
                by_name[entry.name].append(entry)
            self._above[folder] = [*higher, by_name] if by_name else higher
        return self._above[folder]


@dataclass(frozen=True)
class Journal:
    """Writes files of one kind, and lists them in the journal of `folder`."""

    folder: Path
    kind: Kind
    key: str = ""  # For the files that are given none.

    def with_note(self, text: str) -> Journal:
        """Leave a text with every file that is written from now on. It is stored only once."""
        key = hashlib.sha256(text.encode()).hexdigest()[:32]
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        self._add(Entry(key, quote(text), "note", key))
        return replace(self, key=key)

    def _add(self, entry: Entry) -> None:
        # Without its line a file is kept as if a person had written it, which loses nothing.
        with suppress(OSError), (self.folder / JOURNAL).open("a") as journal:
            journal.write(" ".join(entry) + "\n")

    @contextmanager
    def replacing(self, path: Path, key: str = "") -> Iterator[Path]:
        with replacing(path) as draft:
            yield draft
            if draft.is_file():  # And not a pipe or a device.
                name = _listed_name(path.resolve())
                self._add(Entry(_checksum(draft), key or self.key, self.kind, name))

    @contextmanager
    def writing(self, path: Path, key: str = "") -> Iterator[TextIO]:
        with self.replacing(path, key) as draft, open_text(draft) as file:
            yield file

    def tidy(self) -> None:
        """Sort the journal, so that it does not show how often a job was stopped."""
        path = self.folder / JOURNAL
        lines = _lines(path)
        if lines != sorted(set(lines)):
            remove_drafts([path])
            with writing(path) as file:
                file.writelines(f"{line}\n" for line in sorted(set(lines)))


def refuse_to_replace(
    paths: Iterable[Path], *, overwrite: bool = False, inputs: Iterable[Path] = ()
) -> None:
    """Stop a job that would replace anything but Earmark's own unedited files.

    Not even `overwrite` gives up one of its `inputs`. A folder there stands for all that is in it.
    """
    existing = [path for path in paths if path.is_file()]
    read = {path.resolve() for path in inputs} if existing else set()
    journals = Journals()
    for path in existing if read else ():
        real = path.resolve()
        # A summary or a plot that lies among the inputs is not one of them.
        if real in read or (not read.isdisjoint(real.parents) and journals.kind(path) != "other"):
            raise EarmarkError(f"Writing to {path} would replace an input. Choose another name.")
    if not overwrite and (kept := [path for path in existing if not journals.entries(path)]):
        raise EarmarkError(
            f"This would replace {some(kept)}, which Earmark did not write or which was edited "
            "since. Choose another name, or give --overwrite."
        )


def claim(
    path: Path, kind: Kind, *, overwrite: bool = False, inputs: Iterable[Path] = ()
) -> Journal:
    """Check that a file whose name the user chose may be written, and give the journal for it."""
    if has_audio_suffix(path.name):
        raise EarmarkError(f"Writing to {path} would replace or pass for a recording. Rename it.")
    if path.is_dir():
        raise EarmarkError(f"{path} is a folder, but a file is needed.")
    # Scripts reserve a name with an empty file. Beside a recording, it says "no events here".
    is_reserved = path.is_file() and not path.stat().st_size and not recording_beside(path)
    refuse_to_replace([path], overwrite=overwrite or is_reserved, inputs=inputs)
    return Journal(path.resolve().parent, kind)


def _lines(journal: Path) -> list[str]:
    try:
        return journal.read_text("latin-1").splitlines()
    except OSError:  # Most folders have none.
        return []


def _listed_name(path: Path) -> str:
    return quote(path.name, errors="surrogateescape")


def _checksum(path: Path) -> str:
    return digest(path)[:32]
