"""A container's first sound track: its packets, and the signs that some are missing.

FFmpeg steps over most damage without a word. What gives it away is a packet that does not decode,
bytes that belong to no packet, or an end that is not the one the format asks for.
"""

import io
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
from av.audio.frame import AudioFrame
from av.container import InputContainer

from earmark.audio import wav
from earmark.errors import AudioError

# Seconds.
JITTER = 0.1  # Where nothing is missing, time stamps stray by less than this.
SLACK = 0.25  # Codecs add less delay and padding than this.
# Bytes.
LONGEST_MP3_FRAME = 2881
LONGEST_OGG_PAGE = 65307
LONGEST_FRAMING = 300  # What a container puts between two packets.
LONGEST_FRAGMENT = 1 << 24  # Of an MP4 file.
LONGEST_TRAILER = 1 << 26  # The index and the tags that follow a file's last packet.

PLACES_TRIED = 13  # In a long file, to see whether it is several.
MOST_ERRORS = 10_000  # In a row. With each, FFmpeg skips up to 64 KB.

# FFmpeg's names of containers. BARE ones are compressed frames with nothing around them, and PLAIN
# ones are a header and samples. Neither kind has time stamps: FFmpeg makes them up by counting.
BARE = ("mp3", "aac", "ac3", "eac3", "loas", "dts", "amr")
PLAIN = ("wav", "w64", "aiff")
_STATING_A_LENGTH = ("mp3", "flac", "mov", "matroska", "avi", "asf", "flv", "caf", "au", "wv")
_NOT_LISTING_TRACKS = ("mpeg", "mpegts", "flv")  # A track is found when its first packet comes.
_LONG_SEARCH = {"analyzeduration": str(3600 * av.time_base), "probesize": str(1 << 28)}
# The parser of ADTS hides how many bytes it skipped, and only an AVI file's index has its times.
OPTIONS = {"aac": {"fflags": "noparse+nofillin"}, "avi": {"fflags": "sortdts"}}
_WITH_CHECKSUMS = ("flac", "wavpack", "ac3", "eac3")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_FIRST_OGG_PAGE = b"OggS\0\2"
# How a file begins, for the formats in which FFmpeg stops at the end of the first of joined files.
_SIGNATURES = {
    "asf": re.escape(bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")),
    "avi": rb"RIFF.{4}AVI LIST",
    "caf": rb"caff\0\x01\0\0desc",
    "flv": rb"FLV\x01.\0\0\0\x09",
    "wv": rb"wvpk.{12}\0{4}",  # A block that begins at sample 0.
}
_MP3_KILOBITS = (
    (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),  # Under 32 kHz.
    (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
)


class Decoded(NamedTuple):
    """The sound of one packet, and what was amiss since the last sound."""

    frames: list[AudioFrame]
    seconds: float
    stamp: float | None  # The time stamp in seconds.
    packet: av.Packet | None
    hole: int  # The most bytes between two packets.
    is_broken: bool  # Whether there was an error.


class _Tail(io.FileIO):
    """A file from some byte on, as if it began there."""

    def __init__(self, path: Path, start: int) -> None:
        super().__init__(path)
        self._start = start
        self.seek(0)

    def seek(self, at: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(at + self._start if whence == io.SEEK_SET else at, whence) - self._start

    def tell(self) -> int:
        return super().tell() - self._start


def open_file(path: Path, **options: str) -> InputContainer:
    options["protocol_whitelist"] = "file"  # A playlist posing as audio opens no connection.
    if path.suffix.lower() == ".wav":
        # FFmpeg searches the first packets for other codecs. By default that would take as long
        # as detecting in a short file.
        packet = min(max(path.stat().st_size >> 7, 1 << 10), 1 << 18)
        options |= {"max_size": str(packet), "max_probe_packets": "1"}
    # An absolute path cannot be mistaken for an address, as "12:30.wav" would be.
    return av.open(str(path.absolute()), options=options)


def tracks(path: Path) -> Generator[Track]:
    """Yield a file's track, and once that is read, that of each file that was joined to it."""
    start, is_file = 0, path.is_file()
    while True:
        with ExitStack() as stack:
            container = stack.enter_context(_opened(path, start, {}))
            # Some formats need options, and the format is known only once the file is open.
            options = OPTIONS.get(container.format.name)
            if container.format.name in _NOT_LISTING_TRACKS and not container.streams.audio:
                options = _LONG_SEARCH
            if is_file and options:
                container = stack.enter_context(_opened(path, start, options))
            file = stack.enter_context(_Tail(path, start)) if is_file else None
            track = Track(container, str(path), file)
            yield track
            if not (size := track.next_file()):
                return
            start += size


@contextmanager
def _opened(path: Path, start: int, options: dict[str, str]) -> Iterator[InputContainer]:
    """Open the container that begins at the byte `start`."""
    if not start:
        with open_file(path, **options) as container:
            yield container
        return
    options = options | {"protocol_whitelist": "none"}
    with _Tail(path, start) as tail, av.open(tail, "r", options=options) as container:
        yield container


class Track:
    """A sound track, to be read once. With no `file`, as on a pipe, it cannot look ahead."""

    def __init__(self, container: InputContainer, name: str, file: BinaryIO | None = None) -> None:
        if not container.streams.audio:
            raise AudioError(f"{name}: has no sound track.")
        self.container, self.name, self.file = container, name, file
        self.stream = container.streams.audio[0]
        if not self.stream.cctx:
            raise AudioError(f"{name}: has a sound track of an unknown kind.")
        self.decoder = self.stream.cctx
        if self.decoder.name in _WITH_CHECKSUMS:
            self.decoder.options = {"err_detect": "crccheck+explode"}
        self.kind = container.format.name.split(",")[0]
        self.size = container.size or 0  # In bytes.
        is_restarting = av.format.Flags.ts_discont.value & container.format.flags
        self.is_broadcast = bool(is_restarting) and self.kind != "ogg"  # Its clock can be set.
        self.tick = float(self.stream.time_base or 0)  # The seconds in one unit of a time stamp.
        self.start = (container.start_time or 0) / av.time_base  # Of the earliest stream.
        self.has_picture = any(
            av.stream.Disposition.attached_pic not in video.disposition
            for video in container.streams.video
        )
        self.most_errors = MOST_ERRORS
        self.read_to = 0  # The byte after the last packet of any stream.
        self.hole, self.is_broken = 0, False  # Since the last sound, as in `Decoded`.
        self._last_packets: dict[int, av.Packet] = {}  # Of the other streams.

    @property
    def is_plain(self) -> bool:
        """Whether any whole number of the file's blocks of bytes can be decoded."""
        return self.decoder.name.startswith(("pcm_", "adpcm_")) and self.decoder.block_align > 0

    def bytes_at(self, position: int, count: int) -> bytes:
        """Read bytes straight from the file. A pipe gives none."""
        if not self.file:
            return b""
        self.file.seek(max(0, position))
        return self.file.read(count)

    def packets(self) -> Iterator[av.Packet | None]:
        """Yield the sound's packets, and then None, which flushes a decoder."""
        index, errors = self.stream.index, 0
        self.read_to = self._ogg_headers_end() if self.kind == "ogg" else 0
        while errors < self.most_errors:
            try:
                for packet in self.container.demux():
                    if not (size := packet.size):
                        continue
                    if (position := packet.pos) is not None and position > self.read_to:
                        if self.read_to and position - self.read_to > self.hole:
                            self.hole = position - self.read_to
                        self.read_to = position
                    if self.read_to or position == 0:
                        self.read_to += size
                    errors = 0
                    if packet.stream_index == index:
                        yield packet
                    else:
                        self._last_packets[packet.stream_index] = packet
                break
            except av.PatchWelcomeError:  # Such as a joined Ogg file of another rate.
                self.is_broken = True
                break
            except av.FFmpegError:
                errors += 1
                # VLC ends a sound Ogg file with an empty packet, which is an error to FFmpeg.
                self.is_broken |= self.kind != "ogg" or errors == self.most_errors
        yield None

    def frames(self, packet: av.Packet | None) -> list[AudioFrame]:
        """Decode a packet. One that is damaged gives no frames, and sets `is_broken`."""
        try:
            return self.decoder.decode(packet)
        except av.FFmpegError:
            self.is_broken = True
            return []

    def decoded(self) -> Iterator[Decoded]:
        return self._with_ogg_pages_placed() if self.kind == "ogg" else self._decoded()

    def _decoded(self) -> Iterator[Decoded]:
        is_corrupt = False
        skipped = 0  # The ticks of the pauses so far, which an AVI file's stamps leave out.
        for packet in self.packets():
            if packet is not None:
                is_corrupt = packet.is_corrupt
                if self.kind == "avi":  # Only a pause counts as no hole, not even a chunk's header.
                    count = self._empty_chunks_before(packet)
                    skipped += count
                    self.hole = 0 if count else max(self.hole, 8)
            if frames := self.frames(packet):
                first = frames[0]
                count = first.samples if len(frames) == 1 else sum(f.samples for f in frames)
                stamp = None if (ticks := first.pts) is None else (ticks + skipped) * self.tick
                seconds = count / first.sample_rate
                yield Decoded(frames, seconds, stamp, packet, self.hole, self.is_broken)
                self.hole, self.is_broken = 0, False
        self.is_broken |= is_corrupt and self.kind not in PLAIN  # The last packet is not whole.

    def _empty_chunks_before(self, packet: av.Packet) -> int:
        """An AVI file marks a gap with one for each missing frame. FFmpeg does not count them."""
        empty, count = b"%02dwb\0\0\0\0" % self.stream.index, 0
        if packet.pos and packet.duration == 1:
            while self.bytes_at(packet.pos - (count + 2) * len(empty), len(empty)) == empty:
                count += 1
        return count

    def _with_ogg_pages_placed(self) -> Iterator[Decoded]:
        """A page states only when it ends. FFmpeg lets it begin where the last sound page ended.

        So the first page, and one that follows a hole, is held until the next one shows its time.
        """
        held: list[Decoded] = []
        is_first = True
        for part in self._decoded():
            if held and _position(part) != _position(held[0]):
                yield from _ending_at(held, part.stamp)
                held = []
            if held or is_first or part.hole > LONGEST_FRAMING:
                is_lost = is_first and part.hole > LONGEST_FRAMING
                held.append(part._replace(is_broken=True) if is_lost else part)
            else:
                yield part
            is_first = False
        end = (self.stream.start_time or 0) + (self.stream.duration or 0)
        follows_hole = held and held[0].hole > LONGEST_FRAMING
        yield from _ending_at(held, end * self.tick if follows_hole else None)

    def _ogg_headers_end(self) -> int:
        """Find the first byte of sound. The pages of headers and tags before it state no time."""
        at = 0
        while (page := self.bytes_at(at, 27 + 255)).startswith(b"OggS") and len(page) > 27:
            if page[6:14] not in (bytes(8), b"\xff" * 8):
                break
            at += _page_size(page)
        return at

    def stated_end(self) -> float:
        """The stamp at which the header says that the sound ends, or 0 if that is a guess."""
        container, stream = self.container, self.stream
        if container.duration_estimation_method != "stream" or self.kind not in _STATING_A_LENGTH:
            return 0.0
        if self.kind == "mov" and not stream.frames:  # It is in fragments, and has no total.
            return 0.0
        if self.kind == "avi":
            # FFmpeg fits its duration to the file's size. On a pipe, it states 2**30 frames.
            return stream.frames * self.tick if stream.frames != 2**30 else 0.0
        if self.kind == "asf":
            return (stream.duration or 0) * self.tick
        if stream.duration and self.kind in ("mov", "mp3"):
            return ((stream.start_time or 0) + stream.duration) * self.tick
        return (container.duration or 0) / av.time_base

    def is_cut_off(self, end: float) -> bool:
        """Ask this once all packets are read. `end` is the stamp at which the sound ended."""
        stated = self.stated_end()
        if self.kind == "ogg" and self.file:
            tail = self.bytes_at(self.size - 2 * LONGEST_OGG_PAGE, -1)
            return not self.next_file() and (self.is_broken or not _ends_with_last_page(tail))
        if self.is_broken:
            return end < stated - 0.002 if stated else not self.next_file()
        if self.kind == "mpegts" and self.file:
            return all(self.size % packet for packet in (188, 192, 204))
        if self.kind == "asf" and self.size < self._asf_size():
            return True
        if self.kind == "mov":  # FFmpeg stops at a damaged fragment.
            rest = b"" if stated else self.bytes_at(self.read_to, LONGEST_FRAGMENT)
            return end < stated - SLACK or b"moof\0\0\0\x10mfhd" in rest
        for packet in self._last_packets.values():  # The stated length is the longest stream's.
            if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((ticks + (packet.duration or 0)) * packet.time_base))
        return end < stated - (2.0 if self.has_picture else SLACK)

    def _asf_size(self) -> int:
        """The file's size as its header states it, or 0. That of a broadcast means nothing."""
        fields = self.bytes_at(0, 1 << 16).partition(_ASF_PROPERTIES)[2]
        return int.from_bytes(fields[24:32], "little") if fields[72:] and not fields[72] & 1 else 0

    def is_whole(self, packet: av.Packet) -> bool:
        """Whether a bare frame is as long as its header or the bit rate says."""
        frame, rate = bytes(packet), self.decoder.sample_rate
        if self.decoder.name in ("mp2", "mp2float", "ac3"):
            bits = (packet.duration or 0) * self.tick * (self.decoder.bit_rate or 0)
            return len(frame) + 4 >= bits / 8
        is_layer_3 = len(frame) > 2 and frame[1] & 0xE6 == 0xE2 and 0 < frame[2] >> 4 < 15
        if not (self.decoder.name.startswith("mp3") and is_layer_3):
            return True
        kilobits = _MP3_KILOBITS[rate >= 32000][(frame[2] >> 4) - 1]
        return len(frame) >= (144_000 if rate >= 32000 else 72_000) * kilobits // rate

    def next_file(self) -> int:
        """The byte at which a joined file begins that FFmpeg did not go on to, or else 0."""
        if self.file and self.kind in PLAIN:
            self.file.seek(0)
            return wav.next_file(self.file, wav.read_header(self.file))
        if self.kind == "ogg" and self.is_broken:
            rest = self.bytes_at(self.read_to, 2 * LONGEST_OGG_PAGE)
            return self.read_to + rest.index(_FIRST_OGG_PAGE) if _FIRST_OGG_PAGE in rest else 0
        if self.kind in _SIGNATURES and self.read_to:
            rest = self.bytes_at(self.read_to, LONGEST_TRAILER)
            found = re.search(_SIGNATURES[self.kind], rest, re.DOTALL)
            return self.read_to + found.start() if found else 0
        return self._next_mp4_file() if self.kind == "mov" else 0

    def _next_mp4_file(self) -> int:
        """Walk the top-level boxes. Each file begins with one of the type `ftyp`."""
        at = 0
        while len(box := self.bytes_at(at, 16)) == 16:
            if box[4:8] == b"ftyp" and at > 0 and at >= self.read_to:
                return at
            size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
            if not 8 <= size < self.size:
                break
            at += size
        return 0

    def _counts_anew(self) -> bool:
        """Whether the stamps go back somewhere, as in joined FLAC files. A few places are tried."""
        stamps: list[int] = []
        for place in range(1, PLACES_TRIED):
            self.container.seek(self.size * place // PLACES_TRIED, unsupported_byte_offset=True)
            stamped = (p.pts for p in filter(None, self.packets()) if p.pts is not None)
            stamps += islice(stamped, 1)  # The first packet is the rest of a frame, and has none.
        self.hole, self.is_broken = 0, False
        return stamps != sorted(stamps)

    def quick_length(self) -> float | None:
        """The length without decoding, unless the packets show that something is amiss."""
        assert self.file
        if self.kind in PLAIN:
            header = wav.read_header(self.file)
            is_pcm = self.is_plain and self.decoder.name.startswith("pcm_")
            if not header.form or not is_pcm or wav.is_triggered(header, self.name):
                return None
            size = wav.size_of_samples(self.file, header)
            if size != (header.size or size) or self.next_file():
                return None
            return size // self.decoder.block_align / self.decoder.sample_rate
        if self.kind == "avi":  # Its packets do not show its gaps.
            return None
        stated = self.stated_end()
        if self.kind in ("mov", "matroska", "flac") and stated > 60 and not self.has_picture:
            if self.kind == "flac" and self._counts_anew():
                return None
            self.container.seek(round((stated - 1) / self.tick), stream=self.stream)
        last, end = None, 0.0
        for packet in filter(None, self.packets()):
            stamp = (packet.pts or 0) * self.tick
            is_junk = self.kind in BARE and (self.hole or packet.size > LONGEST_MP3_FRAME)
            if packet.pts is None or is_junk or (last and abs(stamp - end) > JITTER):
                return None
            last, end = packet, stamp + (packet.duration or 0) * self.tick
        if self.kind == "mov":  # Its index can list packets that were never written.
            self.frames(last)
        if not last or self.is_broken or not self.is_whole(last):
            return None
        if self.is_cut_off(end) or self.next_file() or (stated and end > stated + SLACK):
            return None
        return (stated if abs(end - stated) < JITTER else end) - self.start


def _position(part: Decoded) -> int | None:
    return None if part.packet is None else part.packet.pos


def _ending_at(page: list[Decoded], end: float | None) -> Iterator[Decoded]:
    """The page, moved later if its stamps fall short of its `end`."""
    late = 0.0
    if page and end is not None and page[0].stamp is not None:
        late = max(0, end - page[0].stamp - sum(part.seconds for part in page))
    return (
        part._replace(stamp=part.stamp + late) if part.stamp is not None else part for part in page
    )


def _page_size(page: bytes) -> int:
    return 27 + page[26] + sum(page[27 : 27 + page[26]])


def _ends_with_last_page(tail: bytes) -> bool:
    """Whether an Ogg file's final page is whole, and flagged as the last."""
    page = tail[tail.rfind(b"OggS\0") :]
    return len(page) >= 27 and len(page) >= _page_size(page) and bool(page[5] & 4)
