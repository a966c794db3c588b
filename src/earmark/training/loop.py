"""The training loop on Lightning Fabric, with its optimizer, checkpoints and logs."""

import copy
import itertools
import json
import logging
import math
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.strategies import DDPStrategy
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch import Tensor

from earmark.errors import EarmarkError
from earmark.files import replacing
from earmark.jobs import in_threads
from earmark.networks.network import Network, exact_convolutions
from earmark.training.dataset import Batch, Sampler, make_batch
from earmark.training.learner import Learner, ramp_up
from earmark.training.recipe import LoopSettings

CHECKPOINT = "checkpoint.safetensors"
LEAST_STEPS = 10  # Even if the time is up.
GPU_WORKERS = 4  # Threads that prepare batches. On a CPU they would only slow the network down.

log = logging.getLogger("earmark")


# The loop.


@dataclass(frozen=True)
class EarlyStopping:
    """Keeps the weights that `metric` rates highest, and ends a run that has stopped gaining."""

    metric: Callable[[Network], float]
    every: int  # Steps between checks.
    patience: int | None = None  # Checks without a gain that end the run...
    patient_until: int = 0  # ...counted from this step.

    def check(self, learner: Learner, checkpoint: Checkpoint) -> float:
        state, value = checkpoint.state, self.metric(learner.network)
        learner.train()
        if state.best is None or value > state.best:
            state.best, state.checks_since = value, 0
            checkpoint.store_weights(learner, "best.")
        elif state.step > self.patient_until:
            state.checks_since += 1
        if self.patience and state.checks_since >= self.patience:
            state.progress = 1.0
        return value


@dataclass(frozen=True)
class Job:
    learner: Learner
    samplers: Sequence[Sampler]
    folder: Path  # For the checkpoint and the logs.
    seed: int = 0
    deadline: float | None = None  # As `time.time()`.
    early_stopping: EarlyStopping | None = None


def make_fabric(settings: LoopSettings) -> Fabric:
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    device = settings.device
    # Apple's MPS has given wrong gradients for batch norm (pytorch#175189), so it is only by name.
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    cuda = device == "cuda" and torch.cuda.is_available()
    precision: Any = "32-true"
    if settings.precision == "mixed" or (settings.precision == "auto" and cuda):
        precision = "16-mixed" if cuda and not torch.cuda.is_bf16_supported(False) else "bf16-mixed"
    several = settings.devices * settings.machines > 1
    try:
        return Fabric(
            accelerator=device,
            strategy=DDPStrategy(start_method="spawn") if several else "auto",
            devices=settings.devices,
            num_nodes=settings.machines,
            precision=precision,
            plugins=LightningEnvironment(),
        )
    except Exception as error:  # Lightning's errors share no narrower base.
        raise EarmarkError(f"The device {settings.device!r} cannot be used: {error}") from None


def fit(job: Job) -> int:
    """Train the learner's network in place, from any checkpoint on, and return the steps taken."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # Advice for Lightning's own users.
        try:
            error = make_fabric(job.learner.settings).launch(partial(_train, job))
        except torch.OutOfMemoryError:
            error = EarmarkError(
                "The GPU's memory is full. Lower loop.batch, and raise loop.accumulate to match."
            )
    if error:
        raise error
    end = Checkpoint.load(job.folder / CHECKPOINT)
    job.learner.load_state_dict(end.part("best.") or end.part("learner."), strict=False)
    job.learner.network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    return end.state.step


@exact_convolutions()
def _train(job: Job, fabric: Fabric) -> Exception | None:
    """Runs on each device. It returns a user's error, which if raised here would be a crash."""
    learner, settings, is_leader = job.learner, job.learner.settings, fabric.is_global_zero
    if fabric.world_size > 1:  # Spawned processes share the tensors that they were sent.
        learner = copy.deepcopy(learner)
    # That layout is quicker, but would break a `view` in a user's own network.
    layout = torch.channels_last if learner.network.settings.front_end else torch.preserve_format
    learner.to(fabric.device, memory_format=layout).train()  # type: ignore[call-overload]
    path = job.folder / CHECKPOINT
    checkpoint = fabric.broadcast(Checkpoint.load(path) if is_leader else Checkpoint())
    plain_optimizer = make_optimizer(learner.network, settings)
    checkpoint.restore(learner, plain_optimizer)
    model, optimizer = fabric.setup(learner, plain_optimizer)
    state, steps = checkpoint.state, fabric.broadcast(settings.steps) or math.inf
    batches = _batches(job, fabric, state.step)
    logger = Logger(job.folder / "logs", state) if is_leader else None
    began = saved = time.time()
    progress_before = state.progress

    while state.progress < 1:
        _seed_step(job.seed, state.step, fabric)
        rate = learning_rate(settings, state.step, state.progress)
        for group in optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        for index in range(settings.accumulate):
            with fabric.no_backward_sync(model, enabled=index < settings.accumulate - 1):
                losses = model(next(batches), state.progress)
                fabric.backward(torch.stack([*losses.values()]).sum() / settings.accumulate)
        if norm := settings.gradient_norm:
            fabric.clip_gradients(model, optimizer, max_norm=norm, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        state.step += 1
        learner.update_teacher(state.step)

        state.progress = state.step / steps
        if job.deadline:  # A run that goes on has the share of its time that was left.
            by_time = progress_before + (time.time() - began) / max(1e-3, job.deadline - began)
            state.progress = max(state.progress, min(by_time, state.step / LEAST_STEPS))

        # One process logs, validates and saves, and tells the others whether to go on.
        error, stopping = None, job.early_stopping
        try:
            if logger:
                logger.step(state, rate, {name: loss.item() for name, loss in losses.items()})
                if stopping and (state.step % stopping.every == 0 or state.progress >= 1):
                    logger.validation(state.step, stopping.check(learner, checkpoint))
                if state.progress >= 1 or time.time() - saved >= settings.checkpoint_seconds:
                    checkpoint.save(path, learner, plain_optimizer)
                    saved = time.time()
        except (EarmarkError, OSError) as caught:
            error = caught
        state.progress, error = fabric.broadcast((state.progress, error))
        if error:
            return error
    return None


def _seed_step(seed: int, step: int, fabric: Fabric) -> None:
    """Each step has its own seed, so a run that goes on draws what an unbroken one would."""
    number = int(np.random.default_rng([seed, step, fabric.global_rank]).integers(2**62))
    if fabric.device.type == "cpu":  # The general call formats a traceback for each idle backend.
        torch.default_generator.manual_seed(number)
    else:
        torch.manual_seed(number)


def _batches(job: Job, fabric: Fabric, step: int) -> Iterator[Batch]:
    settings = job.learner.settings

    def batch(index: int) -> Batch:
        return make_batch(job.samplers, settings.batch, [job.seed, index, fabric.global_rank])

    workers = settings.workers
    if workers is None:
        workers = 0 if fabric.device.type == "cpu" else GPU_WORKERS
    indices = itertools.count(step * settings.accumulate)
    return in_threads(batch, indices, workers) if workers else map(batch, indices)


# The learning rate and the optimizer.

MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.7750, 2.0315)
_LAYER = re.compile(r"backbone\.\w+(\.\d+)?")


def learning_rate(settings: LoopSettings, step: int, progress: float) -> float:
    """The rate at a step, counted from 0, by which the share `progress` of the run is done."""
    per_step = progress / step if step else 1 / (settings.steps or 1000)
    warm_up_end = settings.warm_up_share
    if settings.warm_up_steps:
        warm_up_end = settings.warm_up_steps * per_step
    if settings.warm_up == "exponential":
        factor = ramp_up(progress, warm_up_end)
    else:
        factor = min(1.0, (progress + per_step) / max(warm_up_end, per_step))
    decay_start = max(warm_up_end, settings.decay_from)
    decayed = (progress - decay_start) / (1 - decay_start) if progress > decay_start else 0.0
    factor *= {
        "linear": 1 - decayed,
        "cosine": (1 + math.cos(math.pi * decayed)) / 2,
        "quarter cosine": math.cos(math.pi * decayed / 2),
        "none": 1.0,
    }[settings.decay]
    return max(settings.least_rate, settings.learning_rate * factor)


def make_optimizer(network: Network, settings: LoopSettings) -> torch.optim.Optimizer:
    """Each of its groups has a `scale`, by which to multiply the run's learning rate."""
    layer_of = {name: m[0] for name, _ in network.named_parameters() if (m := _LAYER.match(name))}
    layers = list(dict.fromkeys(layer_of.values()))
    is_muon = settings.optimizer == "muon"
    grouped = defaultdict(list)
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            depth = len(layers) - layers.index(layer_of[name]) if name in layer_of else 0
            hidden = is_muon and name in layer_of and weight.ndim > 1
            scale = settings.fused_rate if name.startswith("frozen.") else 1
            grouped[scale * settings.layer_decay**depth, hidden].append(weight)
    groups = [
        {
            "params": weights,
            "scale": scale,
            "hidden": hidden,
            "weight_decay": settings.weight_decay if hidden or not is_muon else 0.0,
        }
        for (scale, hidden), weights in grouped.items()
    ]
    return Muon(groups) if is_muon else torch.optim.AdamW(groups)


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the groups marked "hidden", and AdamW for the rest.

    Muon is momentum whose update is orthogonalised, and here scaled to the size of AdamW's.
    PyTorch's takes no convolution kernels, and computes in bfloat16, which is slow on most CPUs.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if not group["hidden"] or weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:  # AdamW restores no state that lacks a step.
                    state.update(step=torch.tensor(0.0), velocity=torch.zeros_like(weight))
                velocity = state["velocity"].mul_(MOMENTUM).add_(weight.grad)
                update = _orthogonalised(weight.grad.add(velocity, alpha=MOMENTUM).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                size = 0.2 * max(update.shape) ** 0.5
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * size)
                weight.grad = None  # So AdamW passes it by.
        super().step()
        return loss


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    a, b, c = _QUINTIC
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


# Checkpoints.


@dataclass
class LoopState:
    step: int = 0
    progress: float = 0.0  # The share of the run that is done.
    best: float | None = None  # The best validation figure, and the checks since it.
    checks_since: int = 0


@dataclass
class Checkpoint:
    """An unfinished run as one safetensors file, in which nothing is a pickle.

    It has no random state, because every step seeds its own.
    """

    state: LoopState = field(default_factory=LoopState)
    # Their names start with "learner.", "optimizer." or "best.".
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        if not path.exists():
            return cls()
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
                return cls(LoopState(**json.loads(file.metadata()["position"])), tensors)
        except (SafetensorError, ValueError, TypeError, KeyError) as error:
            raise EarmarkError(f"{path} is damaged ({error}). Remove it to start again.") from None

    def part(self, prefix: str) -> dict[str, Tensor]:
        return {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}

    def store_weights(self, learner: Learner, prefix: str) -> None:
        for name, tensor in learner.state_dict().items():
            if not name.startswith(learner.frozen_prefixes):
                self.tensors[prefix + name] = tensor.detach().cpu().contiguous().clone()

    def save(self, path: Path, learner: Learner, optimizer: torch.optim.Optimizer) -> None:
        self.store_weights(learner, "learner.")
        for index, moments in optimizer.state_dict()["state"].items():
            for name, tensor in moments.items():
                self.tensors[f"optimizer.{index}.{name}"] = tensor.cpu().contiguous()
        with replacing(path) as draft:
            draft.write_bytes(save(self.tensors, {"position": json.dumps(asdict(self.state))}))

    def restore(self, learner: Learner, optimizer: torch.optim.Optimizer) -> None:
        if not (weights := self.part("learner.")):
            return
        missing = learner.load_state_dict(weights, strict=False).missing_keys
        frozen_then_only = any(not name.startswith(learner.frozen_prefixes) for name in missing)
        frozen_now_only = any(name.startswith(learner.frozen_prefixes) for name in weights)
        if frozen_then_only or frozen_now_only:
            raise EarmarkError(
                "The stopped run trained other parts of the network. Go on with it on the kind of "
                "device that began it, a GPU or a CPU, or choose a new folder."
            )
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self.part("optimizer.").items():
            index, name = key.split(".")
            moments[int(index)][name] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(moments)})


# Telling how a run goes.

LINE_SECONDS = 15
LOGGED_STEPS = 10


class Logger:
    """Prints a line now and then, and writes TensorBoard's logs.

    TensorBoard's own writer would put the host's name and the process id in the file's name.
    """

    def __init__(self, folder: Path, state: LoopState) -> None:
        if not log.hasHandlers():  # In a spawned process, or a program that set up no logging.
            log.addHandler(logging.StreamHandler())
            log.setLevel(logging.INFO)
        if state.step:
            log.info("Going on from step %d.", state.step)
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in list(folder.glob("events.out.tfevents.*.*")):  # Release 0.3 named them so.
            earlier.replace(folder / ".".join(earlier.name.split(".")[:4]))
        self._file = folder / f"events.out.tfevents.{time.time():.0f}"
        self._write(file_version="brain.Event:2")
        # This hides what a stopped run logged after its last checkpoint.
        self._write(step=state.step + 1, session_log=SessionLog(status=SessionLog.START))
        self._began = self._printed = time.time()
        self._progress_before = state.progress
        self._losses: dict[str, list[float]] = defaultdict(list)

    def step(self, state: LoopState, rate: float, losses: dict[str, float]) -> None:
        step, progress = state.step, state.progress
        if not math.isfinite(sum(losses.values())):
            raise EarmarkError(f"The loss is not finite at step {step}. Lower loop.learning_rate.")
        for name, value in losses.items():
            self._losses[name].append(value)
        if step % LOGGED_STEPS and progress < 1:
            return
        means = {f"loss/{name}": fmean(values) for name, values in self._losses.items()}
        self._losses.clear()
        self._write_scalars(step, {"learning_rate": rate} | means)
        now = time.time()
        if now - self._printed >= LINE_SECONDS:
            self._printed = now
            left = (now - self._began) * max(0, 1 - progress) / (progress - self._progress_before)
            message = "Step %d, %.0f%%: loss %.4f, %.1f min left."
            log.info(message, step, 100 * progress, sum(means.values()), left / 60)

    def validation(self, step: int, value: float) -> None:
        self._write_scalars(step, {"validation": value})
        log.info("Step %d: validation %.4f.", step, value)

    def _write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        with self._file.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
