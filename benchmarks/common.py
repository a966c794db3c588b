"""Timing whole commands and calls."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

EARMARK = [sys.executable, "-m", "earmark"]
DATA = Path(os.environ.get("EARMARK_TEST_DATA", Path(__file__).parent.parent.parent / "shared"))

# A child's peak memory starts from its parent's, so a small process in between does the measuring.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run(*command, repeats=1):
    """A command's median seconds, and its peak megabytes."""
    results = []
    for _ in range(repeats):
        done = subprocess.run(
            [sys.executable, "-c", _MEASURE, *map(str, command)], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        results.append(list(map(float, done.stdout.split())))
    scale = 1e6 if sys.platform == "darwin" else 1e6 / 1024
    return median(s for s, _ in results), max(m for _, m in results) / scale


def timed(call, repeats=5):
    """A call's median seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return median(seconds)
