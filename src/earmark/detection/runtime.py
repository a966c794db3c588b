"""What runs a network. The plain install has ONNX Runtime; `networks` has the PyTorch one."""

import os
from pathlib import Path
from typing import Protocol

import numpy as np

from earmark.errors import EarmarkError


class Runtime(Protocol):
    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        """float32 (batch, samples) to logits (batch, frames, labels)."""


class OnnxRuntime:
    """Runs each call on one core. `Model` runs several windows at once, which scales better."""

    def __init__(self, graph: Path) -> None:
        # Its official builds report usage to Microsoft unless told otherwise before they load.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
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
