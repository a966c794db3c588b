"""The training loop. It needs PyTorch, Lightning and NumPy, and no audio decoder."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from earmark.networks.network import Network
from earmark.networks.runtime import use_exact_convolutions
from earmark.training.losses import clip_loss, frame_loss
from earmark.training.muon import Muon
from earmark.training.sources import Example


@dataclass(frozen=True)
class LoopSettings:
    steps: int = 1000
    batch: int = 16
    learning_rate: float = 0.005
    weight_decay: float = 0.1
    warm_up_share: float = 0.03  # Of the steps. Then the rate falls in a line to zero.
    positive_weight: float = 3.0
    clip_loss_weight: float = 0.1
    masked_bands: int = 10  # The most that one frequency mask hides.
    workers: int = 0  # Processes that prepare examples. They do not change the result.


class Learner(lightning.LightningModule):
    def __init__(self, network: Network, settings: LoopSettings) -> None:
        super().__init__()
        self.network = network
        self.settings = settings

    def training_step(self, batch: Any) -> Tensor:
        mel = _mask_bands(self.network.front_end(batch.samples), self.settings.masked_bands)
        logits, _ = self.network.from_mel(mel)
        loss = frame_loss(logits, batch.frame_targets, batch.known, self.settings.positive_weight)
        loss += self.settings.clip_loss_weight * clip_loss(logits, batch.clip_targets, batch.known)
        return loss

    def configure_optimizers(self) -> Any:
        settings = self.settings
        hidden = [p for p in self.network.backbone.parameters() if p.ndim > 1]
        rest = [p for p in self.parameters() if not any(p is m for m in hidden)]
        optimizer = Muon(hidden, rest, settings.learning_rate, settings.weight_decay)
        warm_up = max(1.0, settings.warm_up_share * settings.steps)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm_up, 1 - step / settings.steps)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def _mask_bands(mel: Tensor, most: int) -> Tensor:
    """In half of the examples, replace a random run of bands by the example's mean."""
    count, _, bands = mel.shape
    width = torch.randint(-most, most + 1, (count, 1, 1), device=mel.device)
    first = torch.randint(bands, (count, 1, 1), device=mel.device) - width // 2
    band = torch.arange(bands, device=mel.device)
    return torch.where((first <= band) & (band < first + width), mel.mean((1, 2), True), mel)


class _Progress(lightning.Callback):
    def on_train_batch_end(self, trainer: Any, learner: Any, outputs: Any, *_: Any) -> None:
        step, steps = trainer.global_step, trainer.max_steps
        if step % max(1, steps // 100) == 0:
            logging.getLogger("earmark").info(
                "Step %d of %d: loss %.4f", step, steps, outputs["loss"]
            )


def fit(network: Network, examples: Dataset[Example], settings: LoopSettings) -> None:
    """Train `network` in place, on a GPU if there is one."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    use_exact_convolutions()
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # Advice for Lightning's own users.
        trainer = lightning.Trainer(
            max_steps=settings.steps,
            devices=1,
            logger=False,
            callbacks=[_Progress()],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        loader = DataLoader(examples, settings.batch, num_workers=settings.workers)
        trainer.fit(Learner(network, settings), loader)
    network.to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
