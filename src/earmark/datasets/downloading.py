"""Downloads that go on where they stopped, and are checked before they are used."""

import json
import os
import shutil
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

from earmark import __version__
from earmark.errors import EarmarkError
from earmark.files import digest

TIMEOUT_SECONDS = 60
TRIES = 3
LARGEST_TEXT = 1 << 26  # For an answer whose size was not announced.


@dataclass(frozen=True)
class Remote:
    name: str
    address: str
    md5: str
    size: int | None = None


def _open(address: str, start: int = 0) -> HTTPResponse:
    if mirror := os.environ.get("EARMARK_DATA_MIRROR"):
        address = mirror.rstrip("/") + urlsplit(address).path
    headers = {"User-Agent": f"earmark/{__version__}"}
    headers |= {"Range": f"bytes={start}-"} if start else {}
    return urlopen(Request(address, headers=headers), timeout=TIMEOUT_SECONDS)


def zenodo_record(number: int) -> tuple[list[Remote], str]:
    """Its files and its licence."""
    try:
        with _open(f"https://zenodo.org/api/records/{number}") as answer:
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
    most, problem = remote.size or LARGEST_TEXT, "it ended too soon"
    if most - part.stat().st_size > shutil.disk_usage(part).free:
        raise EarmarkError(f"{remote.name} needs {most / 1e9:.1f} GB, and the disk has less.")
    for _ in range(TRIES):
        start = part.stat().st_size if remote.size else 0
        try:
            if start < most:
                with _open(remote.address, start) as answer:
                    _save(answer, part, start * (answer.status == 206), most)
        except HTTPError as error:
            problem = str(error)
            break
        except (OSError, HTTPException, ValueError) as error:
            problem = str(error)
            continue
        if part.stat().st_size >= (remote.size or 0):
            if digest(part, "md5") == remote.md5:
                return
            problem = "its checksum is wrong"
            part.write_bytes(b"")
    raise EarmarkError(f"Downloading {remote.address} failed: {problem}. Run the command again.")


def _save(answer: HTTPResponse, part: Path, start: int, most: int) -> None:
    with part.open("ab" if start else "wb") as file:
        while file.tell() <= most and (block := answer.read1(1 << 20)):
            file.write(block)
