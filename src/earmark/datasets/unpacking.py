"""Unpacking an archive into a folder, without leaving it or replacing a user's file."""

import filecmp
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from earmark.errors import EarmarkError, some

ARCHIVES = (".zip", ".tar.gz", ".tgz", ".tar")


def unpack(file: Path, name: str, folder: Path, scratch: Path) -> None:
    """`name` says what kind `file` is. One that is no archive is copied under that name."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        if name.endswith(".zip"):
            with zipfile.ZipFile(file) as zipped:
                _check(name, {m.filename: m.file_size for m in zipped.infolist()}, scratch)
                zipped.extractall(scratch)  # It makes no links.
        elif name.endswith(ARCHIVES):
            with tarfile.open(file) as tar:
                members = [member for member in tar if member.isfile()]
                _check(name, {member.name: member.size for member in members}, scratch)
                tar.extractall(scratch, members, filter="data")
        else:
            _check(name, {name: 0}, scratch)
            shutil.copyfile(file, scratch / Path(name).name)
        _move(scratch, folder)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise EarmarkError(f"{name} cannot be unpacked: {error}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check(archive: str, sizes: dict[str, int], scratch: Path) -> None:
    paths = map(PureWindowsPath, sizes)  # It knows both kinds of slash, and drives.
    if outside := [path.as_posix() for path in paths if path.anchor or ".." in path.parts]:
        raise EarmarkError(f"{archive} would write outside its folder: {some(outside)}.")
    if (size := sum(sizes.values())) > shutil.disk_usage(scratch).free:
        raise EarmarkError(f"{archive} unpacks to {size / 1e9:.1f} GB, and the disk has less.")


def _move(scratch: Path, folder: Path) -> None:
    moves = {p: folder / p.relative_to(scratch) for p in scratch.rglob("*") if p.is_file()}
    if differing := [b for a, b in moves.items() if b.exists() and not filecmp.cmp(a, b, False)]:
        raise EarmarkError(
            f"{some(differing)} differ from the data set's, and were left alone. Move them away, "
            "or choose another folder."
        )
    for source, target in moves.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
