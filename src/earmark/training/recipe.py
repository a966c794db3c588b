"""A recipe: everything about a training run except its data, seed and output."""

from typing import Literal

from pydantic import Field, field_validator

from earmark.detection.manifest import Profile
from earmark.networks.network import NetworkSettings
from earmark.settings import Settings
from earmark.synthesis.scenes import SceneSettings
from earmark.training.loop import LoopSettings


class DataSettings(Settings):
    """Folders are relative to the data folder."""

    bank: str = "bank"  # A subfolder of clips for each label.
    backgrounds: str | None = None
    held_out_share: float = Field(0.1, gt=0, lt=1)


class ValidationSettings(Settings):
    count: int = Field(300, ge=3)
    scenes: SceneSettings = SceneSettings(seconds=20.0)
    metric: str = "psds1_macro"
    sharing: Literal["auto", "shared", "per-class"] = "auto"


class Recipe(Settings):
    data: DataSettings = DataSettings()
    scenes: SceneSettings = SceneSettings()
    network: NetworkSettings = NetworkSettings()
    loop: LoopSettings = LoopSettings()
    validation: ValidationSettings = ValidationSettings()
    # The network sees 3 s each way, so long windows need to overlap only a little. A floor of 0
    # fades from one to the next.
    offline: Profile = Profile(window=60, hop=56, floor=0)
    live: Profile = Profile(window=4, hop=1, floor=0)

    @field_validator("network")
    @classmethod
    def _is_trainable(cls, network: NetworkSettings) -> NetworkSettings:
        if not network.variable_length or network.front_end.framing != "hop" or network.attention:
            raise ValueError("only the convnet with hop framing can be trained")
        return network
