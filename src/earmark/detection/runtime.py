"""What runs a network. The plain install has ONNX Runtime; `networks` has the PyTorch one."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from earmark.errors import EarmarkError


class Runtime(Protocol):
    """Called from several threads: one a core, or as many as its attribute `concurrency` says."""

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        """float32 (batch, samples) to logits (batch, frames, labels)."""


def import_onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # For the builds that do not read the environment.
    return onnxruntime


class OnnxRuntime:
    """Runs each call on one core. `Model` runs several windows at once, which scales better."""

    def __init__(self, graph: Path) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # It would keep a plan for every length of clip.
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no narrower base.
            raise EarmarkError(f"{graph} cannot be loaded: {error}") from None

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        return self._session.run(["logits"], {"samples": samples})[0]
