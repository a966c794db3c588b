"""Telling how a run goes: a line now and then, and TensorBoard's logs."""

import logging
import math
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from torch.utils.tensorboard import SummaryWriter

from earmark.errors import EarmarkError

LINE_SECONDS = 15
LOGGED_STEPS = 10

log = logging.getLogger("earmark")


class Progress:
    def __init__(self, folder: Path, step: int, progress: float) -> None:
        if not log.hasHandlers():  # In a spawned process, or a program that set up no logging.
            log.addHandler(logging.StreamHandler())
            log.setLevel(logging.INFO)
        if step:
            log.info("Going on from step %d.", step)
        self._board = SummaryWriter(folder, purge_step=step + 1)
        self._start, self._said = (time.time(), progress), time.time()
        self._losses: dict[str, list[float]] = defaultdict(list)

    def step(self, step: int, progress: float, rate: float, losses: dict[str, float]) -> None:
        if not math.isfinite(sum(losses.values())):
            raise EarmarkError(f"The loss is not finite at step {step}. Lower loop.learning_rate.")
        for name, value in losses.items():
            self._losses[name].append(value)
        if step % LOGGED_STEPS and progress < 1:
            return
        means = {name: fmean(values) for name, values in self._losses.items()}
        self._losses.clear()
        self._board.add_scalar("learning_rate", rate, step)
        for name, mean in means.items():
            self._board.add_scalar(f"loss/{name}", mean, step)
        now, (began, first) = time.time(), self._start
        if now - self._said >= LINE_SECONDS:
            self._said, left = now, (now - began) * max(0, 1 - progress) / (progress - first)
            message = "Step %d, %.0f%%: loss %.4f, %.1f min left."
            log.info(message, step, 100 * progress, sum(means.values()), left / 60)

    def validation(self, step: int, figure: float) -> None:
        self._board.add_scalar("validation", figure, step)
        log.info("Step %d: validation %.4f.", step, figure)

    def close(self) -> None:
        self._board.close()
