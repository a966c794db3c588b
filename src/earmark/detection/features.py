"""What `find` knows of a recording: a spectrogram and a model's embeddings, kept on disk.

The spectrogram has a frame every 10 ms, in decibels over the recording's own noise floor, so that a
sound looks alike in a quiet place and a loud one. There is an embedding for every four frames.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from earmark.audio import AudioStream
from earmark.detection.model import Model
from earmark.detection.windows import windows
from earmark.files import file_state, replacing
from earmark.jobs import in_threads

FRAMES_A_SECOND = 100
FRAMES_A_ROW = 4  # Features are stored in rows, each with one embedding.
ROWS_A_SECOND = FRAMES_A_SECOND // FRAMES_A_ROW
RATES = (16_000, 32_000, 48_000, 96_000, 192_000, 384_000)
CACHE_BYTES = 10e9  # About 300 hours. The features that were used longest ago go first.
_KNEE_HZ = 1000  # The bands are evenly spaced well below it, and logarithmically above.
_BAND_STEP = np.log1p(8000 / _KNEE_HZ) / 33  # This gives 32 bands at 16 kHz.
_FLOOR_PERCENTILE = 30
_RANGE_DB = 70  # The floor is no further than this under the loudest band, as in digital silence.
_VERSION = 1  # Features of another version are computed again.


def analysis_rate(sample_rate: int) -> int:
    """Return the lowest of `RATES` that keeps a recording's whole spectrum."""
    return next((rate for rate in RATES if rate >= sample_rate), RATES[-1])


@cache
def _band_filters(rate: int) -> np.ndarray:
    hertz = np.fft.rfftfreq(2 * rate // FRAMES_A_SECOND, 1 / rate)
    count = round(np.log1p(rate / 2 / _KNEE_HZ) / _BAND_STEP)
    corners = _KNEE_HZ * np.expm1(np.arange(count + 1) * _BAND_STEP)
    triangles = [np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(count - 1)]
    return np.stack(triangles, axis=1).astype(np.float32)


def spectrogram(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return decibels as (frames, bands). Frame i is centred on the i-th 10 ms."""
    hop = rate // FRAMES_A_SECOND
    padded = np.pad(samples, (hop // 2, 2 * hop))
    frames = np.lib.stride_tricks.sliding_window_view(padded, 2 * hop)[::hop]
    window = 2 * np.hanning(2 * hop + 1)[:-1].astype(np.float32)
    # With its default norm, NumPy would work in double precision and take three times as long.
    spectrum = np.fft.rfft(frames[: -(-len(samples) // hop)] * window, norm="forward")
    return 10 * np.log10((spectrum.real**2 + spectrum.imag**2) @ _band_filters(rate) + 1e-12)


def over_floor(levels: np.ndarray) -> np.ndarray:
    """Return a spectrogram in whole decibels over each band's own noise floor."""
    floor = np.maximum(np.percentile(levels, _FLOOR_PERCENTILE, axis=0), levels.max() - _RANGE_DB)
    return np.rint(levels - floor).clip(-3, 127)


class Extractor:
    """Turns samples at `rate` into rows of features, with the embeddings of `model`."""

    def __init__(self, model: Model, rate: int, width: int | None = None) -> None:
        self.model, self.rate = model, rate
        self.width = width or model.embed(np.zeros(rate // 2, np.float32), rate).values.shape[1]
        self.row = np.dtype(
            [
                ("scale", np.float32),  # Of the embedding, whose values fill the range of a byte.
                ("embedding", np.int8, self.width),
                ("levels", np.int8, (FRAMES_A_ROW, _band_filters(rate).shape[1])),
            ]
        )

    def of_samples(self, samples: np.ndarray) -> np.ndarray:
        levels = over_floor(spectrogram(samples, self.rate))
        rows = np.zeros(-(-len(levels) // FRAMES_A_ROW), self.row)
        levels = np.pad(levels, ((0, -len(levels) % FRAMES_A_ROW), (0, 0)))
        rows["levels"] = levels.reshape(rows["levels"].shape)
        values, edges = self.model.embed(samples, self.rate)
        centres = (np.arange(len(rows)) + 0.5) / ROWS_A_SECOND
        values = values.take(np.searchsorted(edges, centres) - 1, axis=0, mode="clip")
        rows["scale"] = np.abs(values).max(axis=1) / 127 + 1e-12
        rows["embedding"] = np.rint(values / rows["scale"][:, None])
        return rows

    def of_stream(self, audio: AudioStream, threads: int | None) -> Iterator[np.ndarray]:
        """Yield a recording's rows, about a minute at a time. Each minute has its own floor."""
        length, margin = 60, 1  # Seconds. A window's ends lack context, and its neighbours' count.
        hop = length - 2 * margin
        cut = windows(audio.resampled(self.rate), length * self.rate, hop * self.rate, 1)
        first, rows = 0, None
        for following in in_threads(self.of_samples, cut, threads):
            if rows is not None:
                yield rows[first : (length - margin) * ROWS_A_SECOND]
                first = margin * ROWS_A_SECOND
            rows = following
        assert rows is not None
        yield rows[first:]


class Cache:
    """Features on disk, a file a recording. It ends with the recording's length in seconds."""

    def __init__(self, folder: Path, extractor: Extractor, model_identity: object) -> None:
        self._folder, self._extractor = folder, extractor
        self._identity = _VERSION, extractor.rate, model_identity

    def path(self, recording: Path) -> Path:
        facts = self._identity, recording.resolve(), file_state(recording)
        return self._folder / f"{hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]}.features"

    def compute(
        self, audio: AudioStream, path: Path, threads: int | None, advance: Callable[[float], None]
    ) -> None:
        with replacing(path) as draft, draft.open("wb") as file:
            for rows in self._extractor.of_stream(audio, threads):
                file.write(rows.tobytes())
                advance(len(rows) / ROWS_A_SECOND)
            file.write(np.float64(audio.seconds).tobytes())

    def seconds(self, path: Path) -> float:
        """Return a recording's length, and note that its features were used just now."""
        os.utime(path)
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            return float(np.frombuffer(file.read())[0])

    def trim(self) -> None:
        files = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):  # Another process may be trimming too.
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > CACHE_BYTES:
                Path(path).unlink(missing_ok=True)


class Corpus:
    """Many recordings' rows end to end on one axis of frames, with a silent gap around each.

    So thousands of short recordings are searched as quickly as one long one.
    """

    def __init__(self, parts: Mapping[str, Path | np.ndarray], row: np.dtype, gap: int) -> None:
        self.names, self._parts, self._row = list(parts), list(parts.values()), row
        counts = np.array(
            [
                p.stat().st_size // row.itemsize if isinstance(p, Path) else len(p)
                for p in self._parts
            ]
        )
        gap_rows = -(-gap // FRAMES_A_ROW)
        self.stops = FRAMES_A_ROW * np.cumsum(counts + gap_rows)
        self.starts = self.stops - FRAMES_A_ROW * counts

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Return the rows of these frames. `start` must be a row's first frame."""
        rows = np.zeros(-(-(stop - start) // FRAMES_A_ROW), self._row)
        touched = range(
            np.searchsorted(self.stops, start, "right"), np.searchsorted(self.starts, stop)
        )
        for index in touched:
            first, last = max(start, self.starts[index]), min(stop, self.stops[index])
            into = rows[(first - start) // FRAMES_A_ROW : -(-(last - start) // FRAMES_A_ROW)]
            skipped, part = (first - self.starts[index]) // FRAMES_A_ROW, self._parts[index]
            if isinstance(part, Path):
                with part.open("rb") as file:
                    file.seek(skipped * self._row.itemsize)
                    file.readinto(into.view(np.uint8).data)
            else:
                into[:] = part[skipped : skipped + len(into)]
        return rows

    def blocks(self, stop: int, length: int) -> list[tuple[int, int]]:
        """Cut the frames before `stop` into stretches of about `length`."""
        length -= length % FRAMES_A_ROW
        return list(pairwise([*range(0, stop, length), stop]))
