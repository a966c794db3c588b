"""How soon the review shows a 10-hour file and 10,000 files, in Chromium.

    python benchmarks/review.py

The baseline is opening the example, which lasts 10 s.
It needs 5 GB of room. The long files repeat the example, and the lossy ones a minute's packets.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import av
from common import EARMARK, EXAMPLE, write_wav
from playwright.sync_api import expect, sync_playwright

import earmark
from earmark.audio import read_audio

RATE, HOURS = 48_000, 10
CODECS = {"flac": "flac", "m4a": "aac", "mp3": "libmp3lame", "opus": "libopus", "mkv": "aac"}
expect.set_options(timeout=600_000)


def write_long(path, codec):
    sound = read_audio(EXAMPLE, RATE)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
        frame.sample_rate, packets, at = RATE, [], 0
        while at < HOURS * 3600 * RATE:
            if codec == "flac" or at < 60 * RATE:  # Each FLAC frame holds its own number.
                frame.pts, at = at, at + len(sound)
                encoded = stream.encode(frame)
                packets += [bytes(packet) for packet in encoded if codec != "flac"]
                end = encoded[-1].pts + encoded[-1].duration
                container.mux(encoded)
                continue
            for content in packets:
                packet = av.Packet(content)
                packet.stream, packet.time_base = stream, stream.cctx.time_base
                packet.pts = packet.dts = end
                packet.duration = stream.cctx.frame_size
                at = end = end + packet.duration
                container.mux(packet)
        if codec == "flac":
            container.mux(stream.encode(None))


def drawn(page, action):
    """The seconds that an action takes, with the spectrogram after it."""
    began = perf_counter()
    action()
    page.evaluate("""turn.then(() => new Promise(function look(done) {
        $("view").ariaBusy === "false" ? done() : setTimeout(look, 5, done);
    }))""")
    return perf_counter() - began


@contextmanager
def opened(browser, *arguments):
    """The page, and the seconds from the command to its first spectrogram."""
    page, began = browser.new_page(), perf_counter()
    command = [*EARMARK, "review", *arguments, "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            drawn(page, lambda: page.goto(server.stderr.readline().split()[-1]))
            yield page, perf_counter() - began
        finally:
            page.close()
            server.kill()


def ratios(*seconds):
    return ", ".join(f"{own / baseline:.2f}" for own in seconds) + " times the baseline"


def time_long(browser, name):
    with opened(browser, name) as (page, opening):
        first = drawn(page, lambda: page.evaluate("move(9 * 3600)"))
        again = drawn(page, lambda: page.evaluate("move(8 * 3600)"))
        print(f"{name}: opening, hour 9 and hour 8 take", ratios(opening, first, again))
    Path(name).unlink()


with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    os.chdir(folder)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for _ in range(2):  # The first page also warms the browser up.
        with opened(browser, shutil.copy(EXAMPLE, "short.flac")) as (page, baseline):
            print(f"The baseline is {baseline:.2f} s")
    time_long(browser, write_wav(Path("long.wav"), HOURS * 3600, RATE).name)
    for suffix, codec in CODECS.items():
        write_long(f"long.{suffix}", codec)
        time_long(browser, f"long.{suffix}")

    names = [f"{index:05}.flac" for index in range(10_000)]
    Path("many").mkdir()
    for name in names:
        Path("many", name).symlink_to(EXAMPLE.resolve())
    rows = [(name, i, i + 0.5, "crow", 0.9) for name in names for i in range(10)]
    earmark.Events.from_rows(rows).write("events.tsv")
    with opened(browser, "many") as (page, opening):
        print("10,000 files: opening takes", ratios(opening))
    with opened(browser, "many", "events.tsv") as (page, opening):
        verdicts = [drawn(page, lambda: page.keyboard.press("y")) for _ in range(21)]
        print("100,000 events: opening and a verdict take", ratios(opening, sorted(verdicts)[10]))
