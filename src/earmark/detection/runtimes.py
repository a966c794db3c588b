"""What runs a network. The plain install has ONNX Runtime, and `networks` has the PyTorch one."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from earmark.errors import EarmarkError

# A model folder may also hold its graph in two halves, for live audio. See `SlidingRuntime`.
NEAR_GRAPH = "live-near.onnx"
CONTEXT_GRAPH = "live-context.onnx"


class Runtime(Protocol):
    """Called from several threads: one a core, or as many as its attribute `concurrency` says."""

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        """float32 (batch, samples) to logits (batch, frames, labels)."""


def import_onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # For the builds that do not read the environment.
    return onnxruntime


def _session(graph: Path) -> Any:
    """It runs each call on one core. `Model` runs several windows at once, which scales better."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # It would keep a plan for every length of clip.
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no narrower base.
        raise EarmarkError(f"{graph} cannot be loaded: {error}") from None


class OnnxRuntime:
    def __init__(self, graph: Path) -> None:
        self._session = _session(graph)

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        return self._session.run(["logits"], {"samples": samples})[0]

    def embeddings(self, samples: np.ndarray) -> np.ndarray:
        """float32 (batch, samples) to (batch, frames, width)."""
        return self._session.run(["embeddings"], {"samples": samples})[0]


class Halves:
    """A graph that is cut where each frame has seen only `reach` others on either side."""

    def __init__(self, folder: Path) -> None:
        self._near, self._context = _session(folder / NEAR_GRAPH), _session(folder / CONTEXT_GRAPH)
        self.reach = int(self._near.get_modelmeta().custom_metadata_map["reach"])

    def near(self, samples: np.ndarray) -> np.ndarray:
        """Samples to features, whose last axis is the frames."""
        return self._near.run(None, {"samples": samples})[0]

    def in_context(self, near: np.ndarray) -> np.ndarray:
        """Those features to logits."""
        return self._context.run(None, {"near": near})[0]


class SlidingRuntime:
    """Scores the windows of one live stream, each of which ends `hop` samples after the last.

    They are mostly the same samples again. So the network's first half, which is most of its work,
    runs only on the end of each window.
    """

    concurrency = 1

    def __init__(self, halves: Halves, frame: int, hop: int) -> None:
        self._halves, self._frame, self._hop = halves, frame, hop
        self._samples = self._near = np.zeros((1, 0), np.float32)  # Of the last window.

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        reach, frame = self._halves.reach, self._frame
        shared = samples.shape[1] - self._hop  # The samples that the last window should end with.
        first = shared // frame - 2 * reach  # The frame from which the first half runs again.
        if first > 0 and np.array_equal(samples[:, :shared], self._samples[:, -shared:]):
            # The last window's final frames had not seen what follows them.
            kept = self._near[..., -(shared // frame) : -reach]
            new = self._halves.near(samples[:, first * frame :])[..., reach:]
            near = np.concatenate([kept, new], axis=-1)
        else:
            near = self._halves.near(samples)
        self._samples, self._near = samples, near
        return self._halves.in_context(near)
