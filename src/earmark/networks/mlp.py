"""The DCASE 2017 baseline: a small perceptron over a few standardised frames."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor, nn


@dataclass(frozen=True)
class MlpSettings:
    name: Literal["mlp"] = "mlp"
    reach: int = 2  # Frames on either side.
    width: int = 50
    dropout: float = 0.2
    stride: ClassVar[int] = 1

    def build(self, bands: int) -> Mlp:
        return Mlp(self, bands)


class Mlp(nn.Module):
    def __init__(self, settings: MlpSettings, bands: int) -> None:
        super().__init__()
        width, reach = settings.width, settings.reach
        self.layers = nn.Sequential(
            nn.BatchNorm1d(bands, momentum=None, affine=False),  # Statistics of all the training.
            nn.Conv1d(bands, width, 2 * reach + 1, padding=reach, padding_mode="replicate"),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
            nn.Conv1d(width, width, 1),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
        )

    def forward(self, mel: Tensor) -> Tensor:
        return self.layers(mel.transpose(1, 2)).transpose(1, 2)
