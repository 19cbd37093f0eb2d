"""Defines HuBERT's objective, its metrics and its optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torchmetrics import Metric

from isobatch import keyed
from isobatch.adapters.lightning import _compat
from isobatch.recipes.hubert.batch import SpeechBatch
from isobatch.recipes.hubert.config import SIZES, HubertConfig
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE
from isobatch.recipes.hubert.network import weights
from isobatch.recipes.hubert.network.encoder import encode, logits
from isobatch.recipes.hubert.network.initial_weights import initial_model
from isobatch.recipes.hubert.network.layer import Layer
from isobatch.transfer import to_device


class Hubert(LightningModule):
    """Predicts the cluster of each masked frame. Every loss is a mean over masked frames.

    `frequencies` has each cluster's share of the training frames, and `worst_case` makes the batch for the probe.
    """

    batch_unit = "s"

    def __init__(self, config: HubertConfig, frequencies: Tensor, worst_case: Callable[[], SpeechBatch]) -> None:
        super().__init__()
        clusters = len(frequencies)
        self.config = config
        self.worst_case_batch = worst_case
        self._baseline_losses = -frequencies.log().float()
        # Checkpoints store these three under their names.
        self.model = initial_model(config.model, clusters)
        self.train_use = CodebookUse(clusters)
        self.val_use = CodebookUse(clusters)

    def setup(self, stage: str) -> None:
        """Keep off the fused attention kernels if the trainer is to key every draw."""
        is_exact = getattr(self.trainer, "randomness", None) == "exact" or keyed.seed_of(self) is not None
        for module in self.model.modules():
            if isinstance(module, Layer):
                module.keys_all_dropout = is_exact

    def count_targets(self, batch: SpeechBatch) -> int:
        """Return the number of masked frames, which the loss is a mean over."""
        return int(batch.masked.sum())

    def example_sizes(self, batch: SpeechBatch) -> list[float]:
        """Return each row's length in seconds."""
        return [frames / FRAME_RATE for frames in batch.frames.tolist()]

    def split_batch(self, batch: SpeechBatch, rows: list[int]) -> SpeechBatch:
        """Return the micro-batch that holds those rows."""
        return batch.select_rows(rows)

    def predict(self, batch: SpeechBatch, with_unmasked: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Return the masked frames' logits, their labels, and each row's mean squared feature.

        With `with_unmasked`, the other frames' logits and labels follow those of the masked ones.
        """
        wanted = _true_indices(batch.masked)
        if with_unmasked:
            wanted = torch.cat([wanted, _true_indices(batch.is_real & ~batch.masked)])
        outputs, penalty = encode(self.model, batch, to_device(wanted, self.device))
        scores = logits(self.model, outputs)
        labels = to_device(batch.labels.flatten()[wanted], self.device)
        return scores, labels, penalty

    def training_step(self, batch: SpeechBatch, batch_idx: int) -> Tensor:
        loss_config = self.config.loss
        masked_count = int(batch.masked.sum())
        with_unmasked = loss_config.unmasked_weight > 0
        scores, labels, row_penalties = self.predict(batch, with_unmasked)
        losses = cross_entropy(scores, labels, reduction="none")
        prediction_loss = losses[:masked_count].sum() + loss_config.unmasked_weight * losses[masked_count:].sum()
        masked_per_row = to_device(batch.masked.sum(-1), self.device)
        penalty = (row_penalties * masked_per_row).sum()
        loss = (prediction_loss + loss_config.feature_penalty * penalty) / masked_count
        predicted = scores[:masked_count].argmax(-1)
        self.log("train_loss", loss, prog_bar=True)
        self.log("train_accuracy", (predicted == labels[:masked_count]).float().mean())
        self.log("train_codebook_use", self.train_use(predicted))
        return loss

    def validation_step(self, batch: SpeechBatch, batch_idx: int) -> None:
        """Log the prediction loss alone as `val_loss`, so that trials with different loss weights stay comparable."""
        scores, labels, _ = self.predict(batch)
        predicted = scores.argmax(-1)
        self.val_use.update(predicted)
        baseline_loss = self._baseline_losses[batch.labels[batch.masked]].mean()
        values: dict[str, Any] = {
            "val_loss": cross_entropy(scores, labels),
            "val_accuracy": (predicted == labels).float().mean(),
            "val_codebook_use": self.val_use,
            "val_baseline_loss": to_device(baseline_loss, self.device),
        }
        self.log_dict(values, batch_size=len(labels))

    def configure_optimizers(self) -> Any:
        """Return AdamW, with a rate that rises and then falls linearly."""
        config = self.config
        trainer = _compat.attached_trainer(self)
        scaler = None if trainer is None else getattr(trainer.precision_plugin, "scaler", None)
        optimizer = torch.optim.AdamW(
            self.parameters(),
            config.lr or SIZES[config.model.size].lr,
            betas=(0.9, 0.98),
            eps=1e-6,
            weight_decay=config.weight_decay,
            # A fused optimizer would unscale fp16's gradients itself, too late for them to be clipped.
            fused=None if scaler else True,
        )
        warmup_updates = max(1, round(config.warmup * config.max_updates))

        def lr_factor(update: int) -> float:
            rising = (update + 1) / warmup_updates
            falling = (config.max_updates - update) / (config.max_updates - warmup_updates + 1)
            return max(0.0, min(rising, falling))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip at `clip_norm`, unless the Trainer was given a limit of its own."""
        clip = torch.nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else torch.nn.utils.clip_grad_norm_
        clip(optimizer.param_groups[0]["params"], gradient_clip_val or self.config.clip_norm, foreach=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the model's size, so that the checkpoint can be exported or used as a teacher."""
        checkpoint[weights.CHECKPOINT_KEY] = {"model": self.config.model.model_dump()}


class CodebookUse(Metric):
    """Measures the share of clusters that are the top prediction for any frame. Near 0, the model has collapsed."""

    full_state_update = False
    used: Tensor

    def __init__(self, clusters: int) -> None:
        super().__init__()
        self.add_state("used", torch.zeros(clusters), dist_reduce_fx="max")

    def update(self, predicted: Tensor) -> None:
        self.used = self.used.index_fill(0, predicted, 1)

    def compute(self) -> Tensor:
        return self.used.mean()


def _true_indices(mask: Tensor) -> Tensor:
    """Return the places where a mask is true, counting through its rows end to end."""
    return mask.flatten().nonzero()[:, 0]
