"""A recording for the eye and the ear: its spectrogram, sound for a browser, and clips."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import av
import numpy as np

from earmark.audio import AudioStream, read_rate
from earmark.audio.wav import write_wav
from earmark.errors import AudioError, EarmarkError
from earmark.events import Events
from earmark.files import new_folder, writing
from earmark.formats.reading import by_audio_names, counted, read_events
from earmark.formats.writing import FORMATS
from earmark.jobs import in_threads
from earmark.names import (
    file_name,
    file_names,
    find_recordings,
    output_stems,
    pick_labels,
    without_audio_suffix,
)
from earmark.settings import ClipSettings

ROWS = 160  # The height of a spectrogram in pixels.
WINDOW = 512  # Samples.
RANGE_DB = 70  # The most that lies between a spectrogram's darkest and brightest shade.
TILE = 2048  # The columns of spectrogram in one JPEG file.
PART_SECONDS = 30  # The sound in one MP3 file, so that a browser can decode any stretch of it.
MARGIN_SECONDS = 0.2  # Each file has so much of its neighbours too, which hides the joins.
TABLE = "clips.csv"


# A spectrogram for the eye, made from a stream.


@dataclass(frozen=True)
class Spectrogram:
    """The height of a frequency is its square root, which suits both engines and bats."""

    image: np.ndarray  # uint8, with the highest row first.
    columns_a_second: float
    top_hz: float


def display_rate(path: Path) -> int:
    """Choose the sample rate of a picture. Only an ultrasonic recording keeps more than 32 kHz."""
    rate = read_rate(path)
    return rate if rate > 48000 else max(1000, min(rate, 32000))


def spectrogram(blocks: Iterable[np.ndarray], rate: int, columns_a_second: float) -> Spectrogram:
    """Draw a stream. A column shows the loudest of the frames in it, so that no click is lost."""
    from scipy.fft import rfft

    pooled = max(1, int(np.ceil(rate / columns_a_second / WINDOW)))
    hop = max(1, round(rate / columns_a_second / pooled))
    bins = (np.linspace(0, 1, ROWS, endpoint=False) ** 2 * (WINDOW // 2)).astype(int) + 1
    window = np.hanning(WINDOW).astype(np.float32) / (WINDOW / 4)
    held = np.zeros((WINDOW - hop) // 2, np.float32)  # Samples that later frames need.
    partial = np.zeros((0, ROWS), np.float32)  # Frames that do not fill a column yet.
    parts = []

    def add(block: np.ndarray, final: bool) -> None:
        nonlocal held, partial
        held = np.concatenate([held, block])
        if len(held) >= WINDOW:
            frames = np.lib.stride_tricks.sliding_window_view(held, WINDOW)[::hop]
            rows = np.maximum.reduceat(np.abs(rfft(frames * window)), bins, axis=1)
            held, partial = held[len(frames) * hop :], np.concatenate([partial, rows])
        whole = len(partial) if final else len(partial) // pooled * pooled
        if whole:
            columns = np.maximum.reduceat(partial[:whole], np.arange(0, whole, pooled))
            parts.append((40 * np.log10(columns + 1e-9) + 255).clip(0, 255).astype(np.uint8))
            partial = partial[whole:]

    for block in blocks:
        add(block, final=False)
    add(np.zeros(WINDOW - 1, np.float32), final=True)
    levels = np.concatenate(parts)  # In half decibels.
    # The usual background becomes black and the loudest sound white, at least 30 dB apart.
    low, high = np.percentile(levels[:: 1 + len(levels) // 2000], [20, 99.9])
    low = min(max(low, high - 2 * RANGE_DB), high - 60)
    shades = np.interp(np.arange(256), [max(low, 0), max(high, 60)], [0, 255]).astype(np.uint8)
    return Spectrogram(shades[levels].T[::-1], rate / (hop * pooled), rate / 2)


# A recording as a browser can use it: MP3 sound, and its spectrogram in JPEG tiles.


@dataclass(frozen=True)
class Media:
    seconds: float
    sounds: list[bytes]
    sound_rate: int
    tiles: list[bytes]
    columns_a_second: float
    top_hz: float


def make_media(path: Path, columns_a_second: float) -> Media:
    """Encode the sound and draw the spectrogram, in one reading of the recording."""
    from matplotlib.image import imsave

    audio, rate, sounds = AudioStream.from_file(path), display_rate(path), []
    sound_rate = 16000 if rate <= 16000 else 32000

    def encoding() -> Iterator[np.ndarray]:
        part, margin = PART_SECONDS * rate, round(MARGIN_SECONDS * rate)
        held = [np.zeros(margin, np.float32)]
        for block in audio.resampled(rate):
            held.append(block)
            while sum(map(len, held)) >= part + 2 * margin:
                samples = np.concatenate(held)
                sounds.append(_mp3(samples[: part + 2 * margin], rate, sound_rate))
                held = [samples[part:]]
            yield block
        rest = np.concatenate(held)
        sounds.extend(_mp3(rest[at:], rate, sound_rate) for at in range(0, len(rest), part))

    picture = spectrogram(encoding(), rate, columns_a_second)
    tiles = []
    for first in range(0, picture.image.shape[1], TILE):
        part, tile = picture.image[:, first : first + TILE], io.BytesIO()
        imsave(tile, part, 0, 255, "magma", "jpeg", pil_kwargs={"quality": 60})
        tiles.append(tile.getvalue())
    seconds = float(audio.seconds)
    return Media(seconds, sounds, sound_rate, tiles, picture.columns_a_second, picture.top_hz)


def _mp3(samples: np.ndarray, rate: int, mp3_rate: int) -> bytes:
    sound = io.BytesIO()
    with av.open(sound, "w", "mp3") as container:
        options = {"compression_level": "9"}  # The quickest.
        stream = container.add_stream("libmp3lame", mp3_rate, options, layout="mono")
        assert isinstance(stream, av.AudioStream)
        stream.metadata["encoder"] = "LAME"  # Only then does Firefox cut off the encoder's delay.
        stream.cctx.bit_rate = 32000 if mp3_rate == 16000 else 48000
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return sound.getvalue()


# Each event as a short file of its own, to review by ear.


def _write_spans(path: Path, starts: np.ndarray, ends: np.ndarray, clips: Sequence[Path]) -> int:
    """Add each block to the clips that it overlaps. Return how many begin within the recording."""
    rate, blocks = AudioStream.from_file(path).at_first_rate()
    firsts, stops = np.rint(starts * rate), np.rint(ends * rate)
    unfinished: list[int] = []
    at = begun = 0
    for block in filter(len, blocks):
        earlier, begun = begun, int(np.searchsorted(firsts, at + len(block)))
        unfinished += range(earlier, begun)
        for row in unfinished:
            part = block[int(max(0, firsts[row] - at)) : int(min(len(block), stops[row] - at))]
            write_wav(clips[row], part, rate, append=row < earlier)
        at += len(block)
        unfinished = [row for row in unfinished if stops[row] > at]
        if begun == len(clips) and not unfinished:
            break
    return begun


def cut_clips(
    audio: Path, events: Path, output: Path, settings: ClipSettings
) -> tuple[int, list[str]]:
    """Write clips of those events in a label file that count and that have their audio."""
    files = find_recordings([audio])
    table = counted(read_events(events, purpose="detections"), settings.threshold)
    table = by_audio_names(table, files, "events")
    if settings.labels is not None:
        table = table.select(np.isin(table.label, pick_labels(settings.labels, table.labels)))
    return write_clips(files, table, output, settings.pad)


def write_clips(
    files: Mapping[str, Path], events: Events, output: Path, pad: float
) -> tuple[int, list[str]]:
    """Write a folder for each label, and `clips.csv`. Return the count, and the failures."""
    if np.isnan(events.onset).any():
        raise EarmarkError("A weak label has no times, so it cannot be cut out.")
    events = events.select(np.argsort(events.onset, kind="stable"))
    folders = file_names(events.label, reserved=[TABLE])
    wanted = []
    for row, event in enumerate(events):
        stem = file_name(without_audio_suffix(event.recording))
        wanted.append(f"{folders[event.label]}/{stem}_{event.onset:.3f}_{row}.wav")
    names = np.array([f"{stem}.wav" for stem in output_stems(wanted).values()], object)
    events = replace(events, extra={**events.extra, "clip": names})

    def cut(found: Events) -> tuple[Events, str | None]:
        """Cut one recording. Return the events that were written, and what went wrong."""
        path = files[found.recording[0]]
        clips = [draft / name for name in found.extra["clip"]]
        try:
            count = _write_spans(path, (found.onset - pad).clip(0), found.offset + pad, clips)
        except AudioError as error:
            for clip in clips:
                clip.unlink(missing_ok=True)
            return found.select(slice(0)), str(error)
        if count == len(found):
            return found, None
        late = f"{len(found) - count} event(s), from {found.onset[count]:g} s on, lie past its end"
        return found.select(slice(count)), f"{path}: {late}."

    with new_folder(output) as draft:
        done = list(in_threads(cut, (found for _, found in events.by_recording() if len(found))))
        table = Events.concatenate([written for written, _ in done])
        with writing(draft / TABLE) as file:
            FORMATS["csv"].write(replace(table, reviewed={}), file)
    return len(table), [failure for _, failure in done if failure]
