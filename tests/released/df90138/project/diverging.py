"""A run whose loss is never finite. Only the checkpoint of such a run has the loader key, with its skipped updates."""

import lightning
import torch
from torch.utils.data import DataLoader

import isobatch


class Diverging(lightning.LightningModule):
    def __init__(self, resume):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.resume = resume

    def training_step(self, batch):
        return self.layer(batch).mean() * torch.nan

    def on_train_batch_start(self, batch, index):
        if __name__ == "__main__" and index == 5:
            self.resume.save(self.trainer, "diverging.ckpt")
            raise SystemExit

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train(checkpoint=None):
    resume = isobatch.ExactResume(seed=0, checkpoint=checkpoint)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = isobatch.Trainer(accelerator="cpu", max_epochs=1, callbacks=[resume], **quiet)
    trainer.fit(Diverging(resume), DataLoader(torch.ones(40, 1), 2))


if __name__ == "__main__":
    train()
