"""Running a trained model on a whole data set."""

from importlib.util import find_spec
from pathlib import Path

from earmark.detection.model import Model


def load_for_speed(folder: Path) -> Model:
    """On a GPU if there is one."""
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            from earmark.networks.folder import load_network
            from earmark.networks.runtime import TorchRuntime

            return Model.load(folder, runtime=TorchRuntime(load_network(folder), "cuda", True))
    return Model.load(folder)
