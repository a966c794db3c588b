"""A recording's sound, with every sample at its true time.

Time stamps place the sound. A gap or a damaged stretch becomes silence, and a header's length only
tells whether something is missing. FFmpeg by itself would close the gaps.

There are three kinds of format, and `Timeline` has a reader for each: plain samples (WAV), bare
frames without time stamps (MP3), and containers with time stamps (nearly all others).
"""

import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
from av.audio.frame import AudioFrame

from earmark.audio import wav
from earmark.audio.track import (
    BARE,
    JITTER,
    LONGEST_FRAMING,
    LONGEST_MP3_FRAME,
    LONGEST_OGG_PAGE,
    PLAIN,
    SLACK,
    Decoded,
    Track,
    tracks,
)
from earmark.errors import AudioError, EarmarkWarning, LostAudioWarning

BLOCK_SAMPLES = 1 << 17
LOUDEST = 100.0  # 40 dB over full scale. Anything louder is damage, or integers stored as floats.
MOST_SILENT_HOURS = 100  # In all the gaps of one file.
MOST_NOTES = 5  # Of damage, for one file.
# Seconds.
ROUNDING = 0.002  # Matroska's stamps are whole milliseconds.
CONFIRMING = 1.0  # A jump in the stamps counts if they keep to it for so long.
LONGEST_OVERLAP = 1.0  # Stamps that go back further have started anew.
LONGEST_LEAP = 3600.0  # In a broadcast stream, a later start or a longer gap is another clock.

_TAG = re.compile(
    rb"ID3[\2-\4]\0.(?P<id3>[\0-\x7f]{4})|APETAGEX.{4}(?P<ape>.{4})|^TAG|^LYRICSBEGIN", re.DOTALL
)

type Warn = Callable[[EarmarkWarning], None]
type Sound = Iterator[AudioFrame | float]  # A number is so many seconds of silence.


def ignore_note(note: EarmarkWarning) -> None:
    """Drop a note, for a second reading of a recording whose first reading gave the notes."""


class Block(NamedTuple):
    """Consecutive float32 samples of one channel, at the recording's sample rate."""

    samples: np.ndarray
    rate: int


def mono(samples: np.ndarray, channel: int | None, name: str) -> np.ndarray:
    """Turn samples by channels into one `channel`, counted from 1, or else into their mean."""
    count = samples.shape[1]
    if channel is not None and not 1 <= channel <= count:
        raise AudioError(f"{name}: has no channel {channel}. Its channels are 1 to {count}.")
    if channel is not None or count == 1:
        return np.ascontiguousarray(samples[:, (channel or 1) - 1])
    return np.einsum("ij->i", samples) / count


def silence(seconds: float, rate: int) -> Iterator[Block]:
    for left in range(round(seconds * rate), 0, -BLOCK_SAMPLES):
        yield Block(np.zeros(min(BLOCK_SAMPLES, left), np.float32), rate)


class Timeline:
    """How far one recording has been read, and the notes on it. A live one has no limits."""

    def __init__(self, name: str, warn: Warn, channel: int | None, is_live: bool = False) -> None:
        self.name, self._warn, self._channel, self.is_live = name, warn, channel, is_live
        self.seconds = 0.0
        self.may_drop = False  # Then its reader tells of a sudden end, and connects again.
        self._silent = 0.0  # Of those seconds.
        # The gaps that the file itself states: how many, when the first began, and their total.
        self._gaps, self._first_gap, self._gap_seconds = 0, 0.0, 0.0
        self._damages = 0
        self._damaged_until = -math.inf
        self._junk = 0  # The damaged bytes among bare frames.

    def blocks(self, track: Track, sound: Sound | None = None) -> Iterator[Block]:
        """Yield the whole of a track, which follows any that were read before."""
        rate, seconds = track.decoder.sample_rate, self.seconds
        pause = 0.0  # It waits for the next sound, since a late track's rate is unknown till then.
        is_pcm = track.decoder.name.startswith("pcm_")
        # Joined files can change their rate or channels part way.
        for form, alike in itertools.groupby(sound or self._sound(track), _form):
            if form is None:
                pause = sum(cast(Iterator[float], alike))
                continue
            rate, _, kind = form
            yield from silence(pause, rate)
            seconds, pause = seconds + pause, 0.0
            frames, converter = cast(Iterator[AudioFrame], alike), av.AudioResampler("flt")
            for frame in frames if self.is_live else _gathered(frames):
                for floats in converter.resample(frame):
                    samples = floats.to_ndarray().reshape(floats.samples, -1)
                    samples = mono(samples, self._channel, self.name)
                    if kind.startswith(("flt", "dbl")):
                        samples = self._without_garbage(samples, rate, seconds, is_pcm)
                    yield Block(samples, rate)
                    seconds += len(samples) / rate
        yield from silence(pause, rate)
        if self._gaps:
            self._note(
                f"has {self._gaps} gap(s) in its sound, of {self._gap_seconds:.2f} s in all, from "
                f"{self._first_gap:.2f} s on. They count as silence."
            )
            self._gaps, self._gap_seconds = 0, 0.0

    def _sound(self, track: Track) -> Sound:
        if track.file and track.kind in PLAIN:
            return self._plain_file(track)
        return self._by_bytes(track) if track.kind in BARE else self._by_stamps(track)

    def _without_garbage(
        self, samples: np.ndarray, rate: int, start: float, is_pcm: bool
    ) -> np.ndarray:
        """Damaged bytes can decode to huge numbers. Unscaled integers are left to be refused."""
        if samples.min() >= -LOUDEST and samples.max() <= LOUDEST:
            return samples
        may_be_integers = is_pcm and np.count_nonzero(np.abs(samples) > LOUDEST / 10) > 32
        most = 2.0**32 if may_be_integers else LOUDEST
        wild = np.flatnonzero((np.abs(samples) > most) & np.isfinite(samples))
        if not len(wild):
            return samples
        samples = np.where(np.abs(samples) > LOUDEST, np.float32(0), samples)
        # Garbage is not huge throughout. Its smaller numbers lie near the huge ones.
        for run in np.split(wild, np.flatnonzero(np.diff(wild) > JITTER * rate) + 1):
            first, stop = max(0, run[0] - 256), min(len(samples), run[-1] + 256)
            samples[first:stop] = 0
            self._damaged(start + first / rate, start + stop / rate)
        return samples

    # Silences, and notes.

    def _note(self, text: str, kind: type[EarmarkWarning] = EarmarkWarning) -> None:
        self._warn(kind(f"{self.name}: {text}"))

    def _damaged(self, start: float, stop: float, remark: str = "") -> None:
        self._damages += 1
        self._damaged_until = stop
        if self._damages <= MOST_NOTES or self.is_live:
            text = f"is damaged from {start:.2f} s to {stop:.2f} s, which counts as silence."
            self._note(text + remark, LostAudioWarning)
        elif self._damages == MOST_NOTES + 1:
            self._note(f"is damaged in more places, from {start:.2f} s on.", LostAudioWarning)

    def _silence(self, seconds: float) -> float:
        self._silent += seconds
        if (seconds if self.is_live else self._silent) > MOST_SILENT_HOURS * 3600:
            raise AudioError(
                f"{self.name}: has a gap of {seconds:.0f} s at {self.seconds:.2f} s. A "
                f"recording's gaps may last {MOST_SILENT_HOURS} hours in all. Split the file there."
            )
        self.seconds += seconds
        return seconds

    def _gap(self, seconds: float) -> float:
        """Add silence for a pause that the file states. Nothing was lost in it."""
        if not self._gaps:
            self._first_gap = self.seconds
        self._gaps += 1
        self._gap_seconds += seconds
        return self._silence(seconds)

    def _lost(self, seconds: float, remark: str = "") -> float:
        """Add silence for a damaged stretch."""
        self._damaged(self.seconds, self.seconds + seconds, remark)
        return self._silence(seconds)

    def _ended(self, is_cut_off: bool, stated: float = 0) -> None:
        """Give a note if the end is amiss. `stated` is the header's length, if that is exact."""
        if self.may_drop or not self.seconds:  # The reader refuses a recording without samples.
            return
        if is_cut_off:
            of = f" of {stated:.2f} s" if stated > self.seconds else ""
            text = f"is cut off or damaged at {self.seconds:.2f} s{of}, and ends there."
            self._note(text, LostAudioWarning)
        elif stated and abs(self.seconds - stated) > SLACK:
            self._note(f"states {stated:.2f} s, but holds {self.seconds:.2f} s. All of it is read.")

    # Plain samples, as in WAV. Their place in the file is their time.

    def _plain_file(self, track: Track) -> Sound:
        file = track.file
        assert file
        if not (header := wav.read_header(file)).form:
            yield from self._by_stamps(track)
            return
        start, size = len(header.content), wav.size_of_samples(file, header)
        slack = min(start, 4096) + 8  # Some recorders count the header in the size of the samples.
        is_short = size + slack < (header.size or 0)
        is_cut_off = is_short and abs(header.file_size - track.size) > slack
        if track.is_plain:
            step = 2 * BLOCK_SAMPLES
            parts = (
                track.bytes_at(start + at, min(step, size - at)) for at in range(0, size, step)
            )
            yield from self.plain(track, parts, header, is_cut_off)
            return
        is_mp3 = track.decoder.name.startswith("mp3")
        yield from self._by_bytes(track) if is_mp3 else self._by_stamps(track)
        self._ended(is_cut_off)

    def plain(
        self, track: Track, parts: Iterable[bytes], header: wav.Header, is_cut_off: bool | None
    ) -> Sound:
        """Decode the bytes after a header.

        If `is_cut_off` is None, as on a pipe, it is cut off if it has fewer bytes than it states.
        """
        unit, held, size = track.decoder.block_align, b"", 0
        decoded_seconds = 0.0
        is_triggered = unit == 2 and wav.is_triggered(header, track.name)
        for part in wav.expanded(parts) if is_triggered else parts:
            if isinstance(part, int):
                size += wav.MOTH_BLOCK
                yield self._gap(part / unit / track.decoder.sample_rate)
                continue
            held, size = held + part, size + len(part)
            if whole := len(held) // unit * unit:
                for frame in track.frames(av.Packet(held[:whole])):
                    seconds = frame.samples / frame.sample_rate
                    decoded_seconds += seconds
                    self.seconds += seconds
                    yield frame
                held = held[whole:]
        lacking = (header.size or size) - size
        if is_cut_off is None:
            is_cut_off = lacking > len(header.content)
        stated = self.seconds + lacking * decoded_seconds / max(1, size)
        self._ended(is_cut_off or track.is_broken, stated)

    # Containers with time stamps.

    def _by_stamps(self, track: Track) -> Sound:
        """Compare each packet's stamp with the time so far, and explain what is `missing`."""
        parts, ahead = track.decoded(), deque[Decoded]()
        stated, size = track.stated_end(), 0
        longest = LONGEST_LEAP if track.is_broadcast else math.inf
        overlap = JITTER if track.has_picture else LONGEST_OVERLAP
        origin: float | None = None  # The stamp of time 0...
        former = math.inf  # ...and what that was before the stamps started anew.
        while part := ahead.popleft() if ahead else next(parts, None):
            frames, seconds, stamp, packet, _, _ = part
            if origin is None and stamp is not None:
                if (lead := _lead_in(track, part)) > 0:
                    yield self._lost(lead) if part.is_broken else self._silence(lead)
                origin = stamp - self.seconds
            missing = 0.0 if stamp is None or origin is None else stamp - origin - self.seconds
            if not -ROUNDING < missing < ROUNDING:
                assert origin is not None
                if not -overlap < missing < JITTER:
                    missing = _confirmed(missing, part, ahead, parts)
                now = origin + self.seconds
                is_past_end = now < stated < now + missing - LONGEST_OVERLAP
                if abs(origin + missing - former) < JITTER < abs(missing):
                    origin, former = former, math.inf  # The stamps are back on their earlier clock.
                elif missing < -LONGEST_OVERLAP or missing > longest or is_past_end:
                    origin, former = origin + missing, origin
                    if track.kind != "ogg":  # There it is the usual way to join files.
                        self._note(f"its time stamps start anew at {self.seconds:.2f} s.")
                elif missing > ROUNDING and self._is_damage(track, part, missing, size):
                    yield self._lost(missing)
                elif missing > JITTER:
                    yield self._gap(missing)
                elif missing < -overlap:
                    continue  # The sound has run ahead of the picture.
            size += packet.size if packet is not None else 0
            self.seconds += seconds
            yield from frames
        origin = origin or 0.0
        is_cut_off = track.is_cut_off(origin + self.seconds)
        # The header's length may be that of a picture that outlasts the sound.
        is_telling = stated > 0 and (is_cut_off or origin + self.seconds > stated)
        self._ended(is_cut_off, stated - origin if is_telling else 0)

    def _is_damage(self, track: Track, part: Decoded, missing: float, size: int) -> bool:
        """Tell whether the time that is missing before this part is damage, or only a pause."""
        if part.is_broken or track.kind == "flac":  # Its stamps are a count of samples.
            return True
        if track.kind == "mpegts" and self.seconds - self._damaged_until < SLACK:
            return True  # Only every few frames have a stamp of their own.
        if track.kind == "avi":  # A pause has marks of its own, and then there is no hole.
            return missing > JITTER and part.hole > 0
        # Bytes that gave no packet, enough for much of the gap, tell damage from a pause.
        bytes_a_second = size / max(self.seconds - self._silent, 1)
        needed = min(LONGEST_FRAMING + missing * bytes_a_second / 4, LONGEST_OGG_PAGE)
        return missing > JITTER and part.hole > needed

    # Bare frames, as in MP3 and ADTS.

    def _by_bytes(self, track: Track, seconds_a_byte: float | None = None) -> Sound:
        """A damaged stretch is taken to last as long as so many bytes usually do."""
        size = junk = 0  # Bytes of sound, and damaged ones since the last sound.
        tag_end = 0  # The byte at which the latest tag ends. A tag is not damage.
        unsure = 0  # How many more packets count as junk because they follow junk.
        last = None
        is_mp3 = track.decoder.name.startswith("mp3")
        for packet in track.packets():
            frames = track.frames(packet)
            packet_size = packet.size if packet is not None else 0
            at = track.read_to - packet_size
            if track.hole:
                skipped = track.bytes_at(at - track.hole, 16)
                if junk or (skipped and not _TAG.match(skipped)):
                    junk += track.hole
            is_junk = track.is_broken or (is_mp3 and packet_size > LONGEST_MP3_FRAME)
            track.hole, track.is_broken = 0, False
            if is_junk and packet is not None:
                if at >= tag_end:
                    tag_end = at + _tag_size(bytes(packet))
                if at >= tag_end and (packet_size > LONGEST_MP3_FRAME or any(bytes(packet))):
                    junk, unsure = junk + packet_size, 2
                continue
            if unsure and packet is not None:  # Junk can pass for a frame, but not for several.
                junk, unsure = junk + packet_size, unsure - 1
                continue
            if junk and frames:
                step = frames[0].samples / frames[0].sample_rate
                sounding = self.seconds - self._silent
                usual = sounding / size if size and sounding else step / max(1, packet_size)
                seconds_a_byte = seconds_a_byte or _seconds_a_lost_byte(track, usual)
                remark = " Its length is an estimate, since the format has no time stamps."
                yield self._lost(round(junk * seconds_a_byte / step) * step, remark)
                self._junk, junk = self._junk + junk, 0
            if packet is not None:
                size, last = size + packet_size, packet
            for frame in frames:
                self.seconds += frame.samples / frame.sample_rate
                yield frame
        is_whole = last is None or track.is_whole(last)
        track.is_broken = bool(junk) or not is_whole
        stated = max(0, track.stated_end() - track.start)
        if stated and self.seconds < stated + SLACK:
            is_cut_off = self.seconds < stated - (SLACK if is_whole else 0)
        else:
            is_cut_off = track.is_broken
        self._ended(is_cut_off, stated if is_cut_off else 0)


def _seconds_a_lost_byte(track: Track, usual: float) -> float:
    """Where a header states the length, another pass finds how much is missing in all."""
    if not (track.file and track.stated_end()):
        return usual
    with closing(tracks(Path(track.name))) as opened:
        trial, again = Timeline(track.name, ignore_note, None), next(opened)
        for _ in trial._by_bytes(again, usual):
            pass
    missing = track.stated_end() - track.start - (trial.seconds - trial._silent)
    found = missing / max(1, trial._junk)
    return max(found, 1e-12) if not again.is_broken and -usual < found < 10 * usual else usual


def _lead_in(track: Track, first: Decoded) -> float:
    """Time 0 is where the picture begins, or else the sound, or what was lost of it."""
    assert first.stamp is not None
    if first.is_broken:
        lead = first.stamp - (0 if track.kind in ("flac", "ogg") else track.start)
    elif track.has_picture:
        stated = (track.stream.start_time or 0) * track.tick
        lead = (stated if abs(stated - first.stamp) < JITTER else first.stamp) - track.start
    else:
        return 0.0
    is_other_clock = lead > LONGEST_LEAP and (first.is_broken or track.is_broadcast)
    return 0.0 if is_other_clock else lead


def _confirmed(jump: float, part: Decoded, ahead: deque[Decoded], rest: Iterator[Decoded]) -> float:
    """Return as much of a jump as the next stamps keep to. Their packets go into `ahead`."""
    assert part.stamp is not None
    seconds = sum(later.seconds for later in ahead)
    while seconds < CONFIRMING and (later := next(rest, None)):
        ahead.append(later)
        seconds += later.seconds
    jumps, expected = [jump], part.stamp - jump + part.seconds
    for later in ahead:
        if later.stamp is not None:
            jumps.append(later.stamp - expected)
        expected += later.seconds
    return max(0, min(jumps)) if jump > 0 else min(0, max(jumps))


def _gathered(frames: Iterable[AudioFrame]) -> Iterator[AudioFrame]:
    """Join short frames into long ones, which are much quicker to convert."""
    waiting = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # Or else it would insist on stamps without jitter.
        waiting.write(frame)
        if waiting.samples >= BLOCK_SAMPLES:
            yield from waiting.read_many(BLOCK_SAMPLES)
    yield from waiting.read_many(BLOCK_SAMPLES, partial=True)


def _form(frame: AudioFrame | float) -> tuple[int, str, str] | None:
    if isinstance(frame, float):
        return None
    return frame.sample_rate, frame.layout.name, frame.format.name


def _tag_size(content: bytes) -> int:
    """Find where the tags in a packet end, or return 0. Tags lie between joined MP3 files."""
    end = 0
    for match in _TAG.finditer(content):
        size = 128
        if match["id3"]:
            size = 10 + sum(byte << 7 * place for place, byte in enumerate(match["id3"][::-1]))
        elif match["ape"]:
            size = 32 + int.from_bytes(match["ape"], "little")
        end = max(end, match.start() + size)
    return end
