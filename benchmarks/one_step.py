"""Defines the one-update trial of trial_cost.py, as a recipe and as a function for Ray Tune."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Line(lightning.LightningModule):
    """A linear model with five weights, so that a trial's time is all overhead."""

    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def build(config):
    """Return the module, and its training and validation loaders. This is the recipe."""
    loader = DataLoader(TensorDataset(torch.randn(8, 4)), 8)
    return Line(config["lr"]), (loader, loader)


def train(config):
    """Run the same trial with plain Lightning and W&B, and return its result."""
    import wandb

    module, loaders = build(config)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", num_sanity_val_steps=0, logger=False, **quiet)
    with wandb.init(config=config, settings={"silent": True, "console": "off"}) as run:
        trainer.fit(module, *loaders)
        result = {"val_loss": float(trainer.callback_metrics["val_loss"])}
        run.log(result)
    return result
