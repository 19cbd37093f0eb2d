"""A recipe, which is also a script that trains with our trainer. It is frozen: the stored state has its digest."""

import os
import time
import warnings
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader


class Drift(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def loss(self, batch):
        return (self.layer(batch)[:, 0] - batch.sum(1)).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))

    def on_train_batch_end(self, *rest):
        print("made update", self.global_step, flush=True)
        if self.global_step == 5 and Path("hold").exists():
            Path("held").touch()
            while Path("hold").exists():
                time.sleep(0.02)
            time.sleep(1)  # for the order to stop to arrive

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def build(config):
    data = torch.linspace(-1, 1, 60).reshape(20, 3)
    return Drift(), (DataLoader(data, 5, shuffle=True), DataLoader(data, 20))


if __name__ == "__main__":
    from lightning.pytorch.callbacks import ModelCheckpoint

    import isobatch
    import isosweep

    warnings.simplefilter("ignore")  # they would put paths in the stored log
    lightning.seed_everything(0)
    module, (train, validation) = build({})
    best = ModelCheckpoint(os.environ["SWEEP_CHECKPOINT_DIR"], monitor="loss", mode="max")  # so, the first epoch's
    trainer = isobatch.Trainer(max_epochs=3, logger=False, callbacks=[best], enable_progress_bar=False)
    trainer.fit(module, train, validation)
    of_best = trainer.validate(module, validation, ckpt_path="best", verbose=False)[0]["loss"]
    isosweep.report(loss=of_best)
