"""Frame scores on disk: one file a recording, as a table or in binary."""

import csv
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import TextIO

import numpy as np
from pydantic_core import from_json

from earmark.errors import EarmarkError
from earmark.events import format_seconds
from earmark.files import Journal, Journals, open_text, refuse_to_replace, replacing
from earmark.formats import columns
from earmark.formats.text import cell_at, number, read_text, split_rows
from earmark.names import files_under, folded, output_stems
from earmark.scores import LazyScores, Scores

BINARY_SUFFIX = ".npz"
SCORE_SUFFIXES = (".tsv", ".csv", BINARY_SUFFIX)
_NO_CLASS = {"eventlabel", "label", "class", "filename", "annotation", "annotator", "confidence"}
_LABEL_HEADER = re.compile(rb"([^\r\n]*[\t,;])?(filename|(event_)?label)[\t,;\r\n]", re.IGNORECASE)
_ROWS_AT_A_TIME = 4096
_BYTES_AT_A_TIME = 1 << 16
# Tabs become commas. Whatever would be JSON but is no number becomes a syntax error.
_AS_JSON = bytes.maketrans(b'\t,[]{"tl', b",???????")
_VALUES_AT_A_TIME = 1 << 20
_GREATEST_RATIO = 1000  # Of the unpacked size to the file's, beyond a gigabyte.


# Frame scores as DCASE and `sed_scores_eval` keep them: one TSV a recording.


def score_files(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {path.stem: path}
    files: dict[str, Path] = {}
    for name, file in files_under(path, SCORE_SUFFIXES):
        if name.lower().endswith(BINARY_SUFFIX) and _is_other_archive(file):
            continue
        first = files.setdefault(name[:-4], file)
        if first != file and is_score_file(file):  # One of the two may be the recording's labels.
            if is_score_file(first):
                raise EarmarkError(f"{first} and {file} are scores of one recording. Remove one.")
            files[name[:-4]] = file
    return files


def open_scores(path: str | os.PathLike[str]) -> LazyScores:
    """Like `read_scores`, but each file is read when it is asked for, and not kept."""
    files = score_files(Path(path))
    if not files:
        raise EarmarkError(f"{path} holds no score files (.tsv, .csv or .npz).")
    return LazyScores({name: partial(_read, file) for name, file in files.items()})


def read_scores(path: str | os.PathLike[str]) -> dict[str, Scores]:
    """Read the frame scores in one file, or in all those under a folder.

    A recording's name is its file's path within the folder, without the extension.
    """
    return dict(open_scores(path))


def is_score_file(path: Path) -> bool:
    """Whether a table has an onset, an offset and then nothing but columns of scores."""
    if path.suffix.lower() not in SCORE_SUFFIXES or not path.is_file():
        return False
    if path.suffix.lower() == BINARY_SUFFIX:
        return _is_binary_scores(path)
    with path.open("rb") as file:
        head = file.read(1 << 16)
    if _LABEL_HEADER.match(head):  # Most label tables are known without reading them twice.
        return False
    try:
        is_plain = head.startswith(b"onset\toffset\t")
        text = head.decode(errors="replace") if is_plain else read_text(path)[: 1 << 16]
    except EarmarkError:  # Whoever reads it as labels will say why it is not text.
        return False
    rows = split_rows(text[: text.rfind("\n") + 1] or text, columns.fit).first()
    at = columns.header_row(rows)
    if at is None or (first := _first_score_column(rows[at][1])) is None:
        return False
    names, body = rows[at][1][first:], [cells for _, cells in rows[at + 1 :]]
    if any(number(cell) is None for cells in body[:3] for cell in cells[first:]):
        return False
    # A class may be called "sound" or "species". So may a column of labels that are numbers.
    doubtful = [first + i for i, name in enumerate(names) if columns.has_role(name, "label")]
    follow_on = all(a[first - 1 : first] == b[first - 2 : first - 1] for a, b in pairwise(body))
    are_whole = all(cell_at(cells, column).isdigit() for cells in body for column in doubtful)
    return not doubtful or (follow_on and not are_whole)


def _first_score_column(header: list[str]) -> int | None:
    """Where the labels begin, if this could be the header of a score table."""
    first = 3 if re.fullmatch(r"|index|unnamed: 0", folded(header[0])) else 2
    names = {re.sub(r"[^a-z0-9]", "", name.lower()) for name in header[first:]}
    if not any(header[first:]) or names & _NO_CLASS:
        return None
    if any(map(columns.is_measurement, header[first:])):
        return None
    return first if columns.names_both_times(header[first - 2 : first]) else None


def _read(path: Path) -> Scores:
    if path.suffix.lower() == BINARY_SUFFIX:
        return _read_binary(path)
    try:
        labels, table = _read_plain(path)
    except ValueError, OverflowError, OSError:
        labels, table = _read_any(path)
    try:
        return Scores.from_frames(table, labels)
    except EarmarkError as error:
        raise EarmarkError(f"{path}: {error}") from None


def _read_plain(path: Path) -> tuple[tuple[str, ...], np.ndarray]:
    """The exact layout that programs write. Anything else is a ValueError.

    Its rows are parsed as a JSON array, which is quicker than NumPy's text reader, and as
    quick as pandas without the time to import it.
    """
    with path.open("rb") as file:
        labels = _labels(file.readline())
        parts = []
        while text := (file.read(_BYTES_AT_A_TIME) + file.readline()).rstrip():
            if b"i" in text:
                text = text.replace(b"inf", b"Infinity")
            # Each line ends with a null, which shows whether it has the right number of cells.
            cells = from_json(b"[%b,null]" % text.translate(_AS_JSON).replace(b"\n", b",null,"))
            parts.append(np.fromiter(cells, np.float64).reshape(-1, 3 + len(labels)))
        table = np.concatenate(parts)
        if file.read(1) or not np.isnan(table[:, -1]).all() or np.isnan(table[:, :-1]).any():
            raise ValueError
    return labels, table[:, :-1]


@lru_cache(maxsize=1)
def _labels(line: bytes) -> tuple[str, ...]:
    cells = [cell.strip() for cell in line.decode().split("\t")]
    if cells[:2] != ["onset", "offset"] or b'"' in line or not all(cells):
        raise ValueError
    return tuple(cells[2:])


def _read_any(path: Path) -> tuple[tuple[str, ...], np.ndarray]:
    rows = list(split_rows(read_text(path), columns.fit))
    at = columns.header_row(rows)
    if at is None or (first := _first_score_column(rows[at][1])) is None:
        raise EarmarkError(f"{path} needs the header onset, offset, and then each label.")
    header = rows[at][1]
    while not header[-1]:
        header.pop()
    table = np.empty((len(rows) - at - 1, len(header) - first + 2))
    for frame, (line, cells) in enumerate(rows[at + 1 :]):
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise EarmarkError(
                f"{path}, line {line}: has {len(cells)} cells, but the header has {len(header)}."
            )
        for column in range(first - 2, len(header)):
            value = number(cells[column])
            if value is None or np.isnan(value):
                raise EarmarkError(
                    f"{path}, line {line}: {header[column]} is {cells[column]!r:.60}. "
                    "Write a number."
                )
            table[frame, column - first + 2] = value
    table[:, :2] *= [columns.unit(name) for name in header[first - 2 : first]]
    return tuple(header[first:]), table


class ScoreFolder:
    """It holds nothing but scores, because `sed_scores_eval` refuses any other file among them.

    So the journal of what Earmark wrote is kept in the folder above.
    """

    def __init__(
        self,
        folder: Path,
        recordings: Iterable[str],
        binary: bool = False,
        *,
        overwrite: bool = False,
        inputs: Iterable[Path] = (),
    ) -> None:
        if folder.exists() and not folder.is_dir():
            raise EarmarkError(f"{folder} is a file, but a folder is needed.")
        stems = output_stems(recordings)
        suffix, other = (".npz", ".tsv") if binary else (".tsv", ".npz")
        self.paths = {name: folder / f"{stem}{suffix}" for name, stem in stems.items()}
        refuse_to_replace(self.paths.values(), overwrite=overwrite, inputs=inputs)
        self.journal = Journal(folder.resolve().parent, "scores")
        if any(is_score_file(folder / f"{stem}{other}") for stem in stems.values()):
            raise EarmarkError(
                f"{folder} has these scores as {other} files. Choose another folder."
            )


def note_on_scores(path: Path) -> str | None:
    """What `detect` left with a file of scores, or with a folder's first: its model's rules."""
    return Journals().note_on(next(iter(score_files(path).values())))


def write_scores(path: Path, scores: Scores, journal: Journal | None = None) -> None:
    for _ in save_scores(path, [scores], journal):
        pass


def write_score_file(path: Path, scores: Scores, overwrite: bool) -> None:
    """Write one file that a user named. Its journal is in the folder above, as a ScoreFolder's."""
    refuse_to_replace([path], overwrite=overwrite)
    write_scores(path, scores, Journal(path.resolve().parent.parent, "scores"))


def save_scores(path: Path, parts: Iterable[Scores], journal: Journal | None) -> Iterator[Scores]:
    """Pass a stream of scores on while writing it. The file appears when the stream ends."""
    with journal.replacing(path) if journal else replacing(path) as draft:
        saving = _saving_binary if path.suffix == BINARY_SUFFIX else _saving_table
        yield from saving(draft, parts)


def _saving_table(path: Path, parts: Iterable[Scores]) -> Iterator[Scores]:
    with open_text(path) as file:
        for index, part in enumerate(parts):
            if not index:
                writer = csv.writer(file, delimiter="\t", lineterminator="\n")
                writer.writerow(["onset", "offset", *part.labels])
            _write_frames(part, file)
            yield part


def _write_frames(scores: Scores, file: TextIO) -> None:
    digits = 7 if scores.values.dtype == np.float32 else 12
    line = "%s\t%s" + f"\t%.{digits}g" * len(scores.labels) + "\n"
    times = list(map(format_seconds, scores.edges.tolist()))
    for first in range(0, len(scores), _ROWS_AT_A_TIME):
        rows = enumerate(scores.values[first : first + _ROWS_AT_A_TIME].tolist(), first)
        file.writelines(line % (times[i], times[i + 1], *row) for i, row in rows)


# Frame scores in binary: a NumPy archive that holds the same values in a third of the space.
#
# It has `format_version` and `labels`, and then for each stretch of frames `edges_N` in seconds and
# `values_N`, so that it can be written as a stream.


def _saving_binary(path: Path, parts: Iterable[Scores]) -> Iterator[Scores]:
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, array: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)

        def flush() -> None:
            joined, index = Scores.concatenate(held), len(archive.filelist) // 2 - 1
            add(f"edges_{index}", joined.edges)
            add(f"values_{index}", joined.values)
            held.clear()

        held: list[Scores] = []
        for part in parts:
            if not archive.filelist:
                add("format_version", np.array(1))
                add("labels", np.array(part.labels))
            if sum(stretch.values.size for stretch in held) > _VALUES_AT_A_TIME:
                flush()
            held.append(part)
            yield part
        flush()


def _is_binary_scores(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return {"labels.npy", "edges_0.npy"} <= set(archive.namelist())


def _is_other_archive(path: Path) -> bool:
    """A whole archive of something else, which people may keep among their scores."""
    return zipfile.is_zipfile(path) and not _is_binary_scores(path)


def _read_binary(path: Path) -> Scores:
    try:
        with np.load(path, allow_pickle=False) as archive:
            size = sum(member.file_size for member in archive.zip.infolist())
            if size > 1e9 + _GREATEST_RATIO * path.stat().st_size:
                raise ValueError(f"it would unpack to {size / 1e9:.0f} GB")
            if archive["format_version"] != 1:
                raise ValueError("it is of a later format. Upgrade Earmark")
            labels = archive["labels"].tolist()
            parts = [
                Scores(archive[f"values_{index}"], labels, edges=archive[f"edges_{index}"])
                for index in range(max(1, len(archive.files) // 2 - 1))
            ]
        return Scores.concatenate(parts)
    except (OSError, EOFError, ValueError, KeyError, TypeError, MemoryError) as error:
        raise EarmarkError(f"{path} is not a whole file of Earmark's scores: {error}.") from None
    except zipfile.BadZipFile, zlib.error:
        raise EarmarkError(f"{path} is damaged. Write it again.") from None
