"""The objective and its optimisation."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from isobatch import keyed
from isobatch.recipes.hubert.audio import FRAME_RATE
from isobatch.recipes.hubert.config import HubertConfig
from isobatch.recipes.hubert.data import SpeechBatch
from isobatch.recipes.hubert.model import encode, initial_model, logits, real_frames


class Hubert(LightningModule):
    """Predicts the cluster of each masked frame. Every loss is a mean over masked frames."""

    batch_unit = "s"
    log_frequencies: Tensor

    def __init__(self, config: HubertConfig, frequencies: Tensor, worst_case: Callable[[], SpeechBatch]) -> None:
        super().__init__()
        self.config = config
        self.model = keyed.keyed_dropout(initial_model(config), config.seed)
        self.worst_case_batch = worst_case
        self.register_buffer("log_frequencies", frequencies.log().float(), persistent=False)

    def count_targets(self, batch: SpeechBatch) -> int:
        return int(batch.masked.sum())

    def example_sizes(self, batch: SpeechBatch) -> list[float]:
        return [frames / FRAME_RATE for frames in batch.frames.tolist()]

    def split_batch(self, batch: SpeechBatch, rows: list[int]) -> SpeechBatch:
        return batch.rows(rows)

    def training_step(self, batch: SpeechBatch, batch_idx: int) -> Tensor:
        weights, masked = self.config.loss, batch.masked
        with keyed.examples(batch.keys):
            x, penalty = encode(self.model, batch)
        total = cross_entropy(logits(self.model, x[masked]), batch.labels[masked], reduction="sum")
        total = total + weights.feature_penalty * (penalty * masked.sum(-1)).sum()
        if weights.unmasked_weight:
            seen = real_frames(batch) & ~masked
            unmasked = cross_entropy(logits(self.model, x[seen]), batch.labels[seen], reduction="sum")
            total = total + weights.unmasked_weight * unmasked
        loss = total / masked.sum()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: SpeechBatch, batch_idx: int) -> None:
        """`val_loss` is the prediction loss alone, so that trials with different loss weights stay comparable."""
        labels = batch.labels[batch.masked]
        scores = logits(self.model, encode(self.model, batch)[0][batch.masked])
        values = {
            "val_loss": cross_entropy(scores, labels),
            "val_accuracy": (scores.argmax(-1) == labels).float().mean(),
            "val_baseline_loss": -self.log_frequencies[labels].mean(),
        }
        self.log_dict(values, batch_size=len(labels))

    def configure_optimizers(self) -> Any:
        config = self.config
        optimizer = torch.optim.AdamW(
            self.parameters(), config.lr, betas=(0.9, 0.98), eps=1e-6, weight_decay=config.weight_decay
        )
        warmup = max(1, round(config.warmup * config.max_updates))

        def factor(update: int) -> float:
            return max(
                0.0, min((update + 1) / warmup, (config.max_updates - update) / (config.max_updates - warmup + 1))
            )

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val or self.config.clip_norm, gradient_clip_algorithm or "norm")
