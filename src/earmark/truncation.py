"""Signs that an audio file was cut off. FFmpeg decodes most such files without a word."""

from pathlib import Path

import av
from av.audio.frame import AudioFrame
from av.container import InputContainer

SLACK_SECONDS = 0.25  # Codecs' delay and padding.
LONGEST_OGG_PAGE = 65307  # Bytes.
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # Programs that write to a pipe put about 2 or 4 GiB.


def is_cut_off(path: Path) -> bool:
    """Whether a WAV or Ogg file is shorter than it says. FFmpeg fits their length to the file."""
    if not path.is_file():
        return False
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(4096)
        if head.startswith(b"RIFF") and (at := head.find(b"data")) > 0:
            stated = int.from_bytes(head[at + 4 : at + 8], "little")
            # Some recorders count the header in the size of the data.
            return (
                stated < _UNKNOWN_WAV_SIZE
                and min(stated + at + 8, int.from_bytes(head[4:8], "little")) > size + at + 8
            )
        if head.startswith(b"OggS"):
            file.seek(max(0, size - LONGEST_OGG_PAGE))
            tail = file.read()
            page = tail[tail.rfind(b"OggS\0") :]
            return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return False


def ends_early(container: InputContainer, last: AudioFrame) -> bool:
    """Whether the last frame falls short of a length that the header states exactly."""
    stream = container.streams.audio[0]
    kind = container.format.name.split(",")[0]
    # Without a Xing header, which also sets a start time, an MP3's length is a guess.
    exact = kind in ("flac", "aiff", "mov", "matroska") or (kind == "mp3" and stream.start_time)
    if not exact or last.time is None:
        return False
    if stream.duration and stream.time_base:
        stated = float(stream.duration * stream.time_base)
    else:
        stated = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
    return last.time + last.samples / last.sample_rate < stated - SLACK_SECONDS
