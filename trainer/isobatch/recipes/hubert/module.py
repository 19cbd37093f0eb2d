"""The objective and its optimisation."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torchmetrics import Metric

from isobatch.recipes.hubert.batch import SpeechBatch
from isobatch.recipes.hubert.config import SIZES, HubertConfig
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE
from isobatch.recipes.hubert.network import weights
from isobatch.recipes.hubert.network.encoder import adopt, encode, logits, moved
from isobatch.recipes.hubert.network.weights import initial_model


class CodebookUse(Metric):
    """The share of the clusters that are the top prediction for any frame. Near 0, the model has collapsed."""

    full_state_update = False
    used: Tensor

    def __init__(self, clusters: int) -> None:
        super().__init__()
        self.add_state("used", torch.zeros(clusters), dist_reduce_fx="max")

    def update(self, predicted: Tensor) -> None:
        self.used = self.used.index_fill(0, predicted, 1)

    def compute(self) -> Tensor:
        return self.used.mean()


class Hubert(LightningModule):
    """Predicts the cluster of each masked frame. Every loss is a mean over masked frames."""

    batch_unit = "s"

    def __init__(self, config: HubertConfig, frequencies: Tensor, worst_case: Callable[[], SpeechBatch]) -> None:
        super().__init__()
        self.config, self.worst_case_batch, self._surprisals = config, worst_case, -frequencies.log().float()
        self.model = adopt(initial_model(config.model, len(frequencies)), config.model.compile)
        self.train_use, self.val_use = CodebookUse(len(frequencies)), CodebookUse(len(frequencies))

    def count_targets(self, batch: SpeechBatch) -> int:
        return int(batch.masked.sum())

    def example_sizes(self, batch: SpeechBatch) -> list[float]:
        return [frames / FRAME_RATE for frames in batch.frames.tolist()]

    def split_batch(self, batch: SpeechBatch, rows: list[int]) -> SpeechBatch:
        return batch.rows(rows)

    def predict(self, batch: SpeechBatch, with_unmasked: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Logits and labels of the masked frames, followed by any others; and each row's mean squared feature."""
        parts = (batch.masked, batch.real & ~batch.masked)[: 1 + with_unmasked]
        wanted = torch.cat([part.flatten().nonzero()[:, 0] for part in parts])
        x, penalty = encode(self.model, batch, moved(wanted, self.device))
        return logits(self.model, x), moved(batch.labels.flatten()[wanted], self.device), penalty

    def training_step(self, batch: SpeechBatch, batch_idx: int) -> Tensor:
        weight, count = self.config.loss, int(batch.masked.sum())
        scores, labels, penalty = self.predict(batch, weight.unmasked_weight > 0)
        losses = cross_entropy(scores, labels, reduction="none")
        total = losses[:count].sum() + weight.unmasked_weight * losses[count:].sum()
        loss = (total + weight.feature_penalty * (penalty * moved(batch.masked.sum(-1), self.device)).sum()) / count
        predicted = scores[:count].argmax(-1)
        self.log("train_loss", loss, prog_bar=True)
        self.log("train_accuracy", (predicted == labels[:count]).float().mean())
        self.log("train_codebook_use", self.train_use(predicted))
        return loss

    def validation_step(self, batch: SpeechBatch, batch_idx: int) -> None:
        """`val_loss` is the prediction loss alone, so that trials with different loss weights stay comparable."""
        scores, labels, _ = self.predict(batch)
        self.val_use.update(predicted := scores.argmax(-1))
        values: dict[str, Any] = {
            "val_loss": cross_entropy(scores, labels),
            "val_accuracy": (predicted == labels).float().mean(),
            "val_codebook_use": self.val_use,
            "val_baseline_loss": moved(self._surprisals[batch.labels[batch.masked]].mean(), self.device),
        }
        self.log_dict(values, batch_size=len(labels))

    def configure_optimizers(self) -> Any:
        """A fused optimizer would unscale fp16's gradients itself, too late for them to be clipped."""
        config, scaler = self.config, self._trainer and getattr(self._trainer.precision_plugin, "scaler", None)
        options: dict[str, Any] = {"weight_decay": config.weight_decay, "fused": None if scaler else True}
        lr = config.lr or SIZES[config.model.size].lr
        optimizer = torch.optim.AdamW(self.parameters(), lr, betas=(0.9, 0.98), eps=1e-6, **options)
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
        clip = torch.nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else torch.nn.utils.clip_grad_norm_
        clip(optimizer.param_groups[0]["params"], gradient_clip_val or self.config.clip_norm, foreach=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[weights.SECTION] = {"model": self.config.model.model_dump()}
