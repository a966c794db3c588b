"""Public datasets: where they are, getting one into a folder, and listing what a copy lacks.

pooch is not used here. It cannot go on with a download that was cut off, which matters at tens of
gigabytes, and it unpacks over files that a user has corrected.
"""

import filecmp
import hashlib
import json
import logging
import os
import shutil
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PureWindowsPath
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

from earmark import __version__
from earmark.errors import EarmarkError, some
from earmark.files import digest
from earmark.formats.reading import read_events
from earmark.names import AUDIO_SUFFIXES, files_under, match_recordings

WORK = ".earmark-data"  # Unfinished downloads, and an empty file for each thing that is done.
TIMEOUT_SECONDS = 60
PAUSES = (2, 8, 30, 60)  # Seconds before each further try, while none of them gains anything.
LARGEST_TEXT = 1 << 26  # Bytes, for an answer whose size was not announced.
TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar")

log = logging.getLogger("earmark")


# Where each data set is, and how it is laid out.


_TASK4 = (
    "https://raw.githubusercontent.com/ankitshah009/"
    "Task-4-Large-scale-weakly-supervised-sound-event-detection-for-smart-cars/"
    "96dc262e3869580c0ff4c4de622995a8e3573ad9/groundtruth_release/"
)
_YOUTUBE = "The audio is from YouTube, and each video has its own terms."
_TUT = "Tampere University of Technology; non-commercial use only, as its licence file says."


@dataclass(frozen=True)
class Record:
    """The files of a Zenodo record that match a pattern. Zenodo lists their checksums."""

    number: int
    pattern: str = "*"
    into: str = "."  # {stem} stands for the file's name without its extension.


@dataclass(frozen=True)
class Listed:
    """A file that is not on Zenodo."""

    address: str
    md5: str


@dataclass(frozen=True)
class Dataset:
    """A public data set, and the parts that it is downloaded in."""

    title: str
    licence: str
    parts: tuple[Record | Listed, ...]
    # For each table that names recordings, where their audio is. Both may hold wildcards.
    lists: dict[str, str] = field(default_factory=dict)


DATASETS = {
    "dcase2017-task2": Dataset(
        "TUT Rare Sound Events 2017 (Diment, Mesaros, Heittola and Virtanen)",
        f"{_TUT} The events are from Freesound, each with its own licence.",
        (
            *(Record(401395, pattern) for pattern in ("*.doc.zip", "*mixture_data*")),
            *(Record(1160455, pattern) for pattern in ("*.txt", "*.doc.zip", "*mixture_data*")),
        ),
        {"**/mixture_data/*/*/meta/event_list_*.csv": "**/mixture_data"},
    ),
    "dcase2017-task3": Dataset(
        "TUT Sound Events 2017 (Heittola, Mesaros and Virtanen)",
        _TUT,
        (Record(814831, "*.zip"), Record(1040179, "*.zip")),
        {"**/evaluation_setup/street*_evaluate.txt": "."},
    ),
    "dcase2017-task4": Dataset(
        "DCASE 2017 task 4, smart cars (CMU and Inria)",
        f"The labels are Apache 2.0, from AudioSet (Google, CC BY 4.0). {_YOUTUBE}",
        tuple(
            Listed(f"{_TASK4}groundtruth_{name}_set.csv", md5)
            for name, md5 in {
                "weak_label_training": "1a98a76221fa5b5a85aaee9dbf02a2bf",
                "weak_label_testing": "b742b4d6517c82595e09a65d470ff811",
                "strong_label_testing": "da6079ac7c196c679b450cefdd0e8700",
                "strong_label_evaluation": "e054443c549385fed163b4f63040e703",
            }.items()
        ),
        {"groundtruth_weak_label_training_set.csv": "audio", "groundtruth_strong_*.csv": "audio"},
    ),
    "desed": Dataset(
        "DESED (Turpault, Serizel, Salamon and Shah)",
        f"As each Zenodo record states. {_YOUTUBE}",
        (
            Record(4639776, "audioset_metadata.tar.gz"),
            Record(6444477, "audioset_strong.tsv", "metadata/train"),
            Record(6026841, "dcase_synth.zip"),
        ),
        {
            "metadata/train/weak.tsv": "audio/train/weak",
            "metadata/train/unlabel_in_domain.tsv": "audio/train/unlabel_in_domain",
            "metadata/train/audioset_strong.tsv": "audio/train/strong_label_real",
            "metadata/validation/validation.tsv": "audio/validation/validation",
            "dcase_synth/metadata/train/*/soundscapes.tsv": "dcase_synth/audio/train",
        },
    ),
    "maestro": Dataset(
        "MAESTRO Real (Martín-Morató, Harju and Mesaros)",
        "As its Zenodo record states.",
        (Record(7244360, "development_a*.zip", "maestro"),),
        {"maestro/development_annotation": "maestro/development_audio"},
    ),
    "dcase2024-evaluation": Dataset(
        "The evaluation set of DCASE 2024 Task 4",
        "As its Zenodo record states.",
        (Record(11425124, "*", "audio/eval24"),),
    ),
    "realdesed": Dataset(
        "RealDESED",
        "Each recording is CC0 or CC BY, as metadata.csv says. The annotations are CC BY 4.0.",
        (Record(20056072, "*.zip", "{stem}"),),
        {f"{split}/**/annotations.csv": split for split in ("train", "validation", "test")},
    ),
}
# By its number, the part of a record that was once taken. A copy that has it needs no other.
FORMER_PARTS = {
    1160455: Record(1160455),
    7244360: Record(7244360, "development_a*.zip", "maestro/{stem}"),
}
ALIASES = {
    "tut-rare-sound-events-2017": "dcase2017-task2",
    "tut-sound-events-2017": "dcase2017-task3",
    "maestro-real": "maestro",
}


# Getting a data set into a folder, and listing what a copy lacks.


def find_dataset(name: str) -> Dataset:
    key = name.lower().replace("_", "-").replace(" ", "-")
    key = ALIASES.get(key, key)
    if key not in DATASETS:
        raise EarmarkError(f"There is no data set {name!r}. Choose from {some(DATASETS, 20)}.")
    return DATASETS[key]


def get(dataset: Dataset, folder: Path) -> None:
    """Download and unpack the parts that are not done yet."""
    for part in dataset.parts:
        former = FORMER_PARTS.get(part.number, part) if isinstance(part, Record) else part
        if (done := _mark(folder, part)).exists() or _mark(folder, former).exists():
            continue
        for remote in _remotes(part):
            stem = Path(remote.name).name.partition(".")[0]
            into = part.into.format(stem=stem) if isinstance(part, Record) else "."
            _get_file(remote, folder, folder / into)
        done.touch()


def _mark(folder: Path, thing: object) -> Path:
    """Name the file that says that `thing` is done. Renaming its class would lose the mark."""
    return folder / WORK / hashlib.sha256(repr(thing).encode()).hexdigest()[:24]


def _remotes(part: Record | Listed) -> list[Remote]:
    if isinstance(part, Listed):
        return [Remote(part.address.rpartition("/")[2], part.address, part.md5)]
    files, licence = zenodo_record(part.number)
    log.info("Zenodo's record %d has the licence %s.", part.number, licence)
    if not (wanted := [file for file in files if fnmatch(file.name, part.pattern)]):
        raise EarmarkError(f"Zenodo's record {part.number} has no file like {part.pattern}.")
    return wanted


def _get_file(remote: Remote, folder: Path, into: Path) -> None:
    if (done := _mark(folder, remote)).exists():
        return
    part = done.with_suffix(".part")
    file = folder / Path(remote.name).name  # The user may have downloaded it by hand.
    if not (file.is_file() and digest(file, "md5") == remote.md5):
        size = f", {remote.size / 1e6:.0f} MB" if remote.size else ""
        log.info("Downloading %s%s.", remote.name, size)
        download(remote, part)
        file = part
    unpack(file, remote.name, into, done.with_suffix(".unpacked"))
    done.touch()
    part.unlink(missing_ok=True)


def check(dataset: Dataset, folder: Path) -> Iterator[tuple[str, str, int, list[str]]]:
    """For each list, yield its path, its audio's folder, its length and the missing recordings."""
    for pattern, place in dataset.lists.items():
        if not (tables := sorted(folder.glob(pattern))):
            raise EarmarkError(f"{folder} has no {pattern}. Leave out --check to download it.")
        homes = [folder] if place == "." else folder.glob(place)
        found = (pair for home in homes for pair in files_under(home, AUDIO_SUFFIXES))
        audio = {name for name, path in found if path.stat().st_size}
        for table in tables:
            named = read_events(table).durations
            pairs = match_recordings(named, audio)
            missing = [name for name in named if name not in pairs]
            yield table.relative_to(folder).as_posix(), place, len(named), missing


# Downloads that go on where they stopped, and are checked before they are used.


@dataclass(frozen=True)
class Remote:
    """One file to download."""

    name: str
    address: str
    md5: str
    size: int | None = None


def _request(address: str, start: int = 0) -> HTTPResponse:
    if mirror := os.environ.get("EARMARK_DATA_MIRROR"):
        address = mirror.rstrip("/") + urlsplit(address).path
    headers = {"User-Agent": f"earmark/{__version__}"}
    if start:
        headers["Range"] = f"bytes={start}-"
    return urlopen(Request(address, headers=headers), timeout=TIMEOUT_SECONDS)


def _with_retries[T](attempt: Callable[[], T], part: Path | None = None) -> T:
    """Try again while the server is busy or, if a `part` is being filled, the connection fails."""
    pauses, furthest = list(PAUSES), part.stat().st_size if part else 0
    while True:
        try:
            return attempt()
        except (OSError, HTTPException, ValueError) as error:
            is_temporary = part is not None
            if isinstance(error, HTTPError):
                is_temporary = error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code >= 500
                error.close()
            if part and part.stat().st_size > furthest:
                pauses, furthest = list(PAUSES), part.stat().st_size
            elif is_temporary and pauses:
                log.info("Trying again in %d s: %s.", pauses[0], error)
                time.sleep(pauses.pop(0))
            else:
                raise


def zenodo_record(number: int) -> tuple[list[Remote], str]:
    """Ask Zenodo for a record's files and its licence."""
    try:
        with _with_retries(lambda: _request(f"https://zenodo.org/api/records/{number}")) as answer:
            record = json.loads(answer.read(LARGEST_TEXT))
        files = [
            Remote(
                file["key"],
                f"https://zenodo.org/records/{number}/files/{quote(file['key'])}?download=1",
                file["checksum"].removeprefix("md5:"),
                int(file["size"]),
            )
            for file in record["files"]
        ]
        return files, str(record["metadata"].get("license", {}).get("id", "not stated"))
    except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise EarmarkError(
            f"Zenodo's record {number} cannot be listed: {error}. Try again, or check a copy that "
            "you have with --check."
        ) from None


def download(remote: Remote, part: Path) -> None:
    """Fill `part` until it is the whole file. What has come is kept for the next call."""
    part.parent.mkdir(parents=True, exist_ok=True)
    part.touch()
    most = remote.size or LARGEST_TEXT
    if most - part.stat().st_size > shutil.disk_usage(part).free:
        raise EarmarkError(f"{remote.name} needs {most / 1e9:.1f} GB, and the disk has less.")
    try:
        _with_retries(lambda: _save_rest(remote, part, most), part)
        if digest(part, "md5") != remote.md5:  # Gigabytes are not fetched again unasked.
            part.write_bytes(b"")
            raise ValueError("its checksum is wrong")
    except (OSError, HTTPException, ValueError) as error:
        raise EarmarkError(
            f"Downloading {remote.address} failed: {error}. Run the command again."
        ) from None


def _save_rest(remote: Remote, part: Path, most: int) -> None:
    """A server that ignores the range sends the whole file, which then replaces the part."""
    start = part.stat().st_size if remote.size else 0
    if start >= most:
        return
    with _request(remote.address, start) as answer:
        mode = "ab" if answer.status == HTTPStatus.PARTIAL_CONTENT else "wb"
        with part.open(mode) as file:
            while file.tell() <= most and (block := answer.read1(1 << 20)):
                file.write(block)
    if part.stat().st_size < (remote.size or 0):
        raise ConnectionError("it ended too soon")


# Unpacking an archive into a folder, without leaving it or replacing a user's file.


def unpack(file: Path, name: str, folder: Path, scratch: Path) -> None:
    """Unpack `file`, whose kind `name` tells. One that is no archive is copied under that name."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        if name.endswith(".zip"):
            with zipfile.ZipFile(file) as zipped:
                _check_members(name, {m.filename: m.file_size for m in zipped.infolist()}, scratch)
                zipped.extractall(scratch)  # It makes no links.
        elif name.endswith(TAR_SUFFIXES):
            with tarfile.open(file) as tar:
                members = [member for member in tar if member.isfile()]
                _check_members(name, {member.name: member.size for member in members}, scratch)
                tar.extractall(scratch, members, filter="data")
        else:
            _check_members(name, {name: 0}, scratch)
            shutil.copyfile(file, scratch / Path(name).name)
        _move_into(scratch, folder)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise EarmarkError(f"{name} cannot be unpacked: {error}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_members(archive: str, sizes: dict[str, int], scratch: Path) -> None:
    paths = map(PureWindowsPath, sizes)  # It knows both kinds of slash, and drives.
    if outside := [path.as_posix() for path in paths if path.anchor or ".." in path.parts]:
        raise EarmarkError(f"{archive} would write outside its folder: {some(outside)}.")
    if (size := sum(sizes.values())) > shutil.disk_usage(scratch).free:
        raise EarmarkError(f"{archive} unpacks to {size / 1e9:.1f} GB, and the disk has less.")


def _move_into(scratch: Path, folder: Path) -> None:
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
