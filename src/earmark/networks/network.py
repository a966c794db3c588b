"""A whole network: front end, backbone and head."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from earmark.networks.convnet import ConvNet, ConvNetSettings
from earmark.networks.frontend import LogMel, MelSettings


@dataclass(frozen=True)
class NetworkSettings:
    sample_rate: int = 16000
    front_end: MelSettings = field(default_factory=MelSettings)
    architecture: ConvNetSettings = field(default_factory=ConvNetSettings)

    @property
    def frame_samples(self) -> int:
        return self.front_end.hop * self.architecture.stride


class Network(nn.Module):
    """(batch, samples) to logits (batch, frames, labels) and embeddings (batch, frames, width)."""

    def __init__(self, settings: NetworkSettings, label_count: int) -> None:
        super().__init__()
        self.settings = settings
        self.front_end = LogMel(settings.front_end, settings.sample_rate)
        self.backbone = ConvNet(settings.architecture, settings.front_end.bands)
        self.head = nn.Linear(settings.architecture.width, label_count)
        # Most labels are absent most of the time. Starting there saves the first steps.
        nn.init.zeros_(self.head.weight)
        nn.init.constant_(self.head.bias, -4.0)

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        return self.from_mel(self.front_end(samples))

    def from_mel(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.backbone(mel)
        return self.head(embeddings), embeddings
