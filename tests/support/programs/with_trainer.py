"""A Lightning script in which only the Trainer has been changed."""

import argparse
import time
from pathlib import Path

import lightning
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import WandbLogger
from toy import build

import isobatch


class Hold(lightning.Callback):
    def on_train_batch_end(self, trainer, *rest):
        while trainer.global_step == 8 and Path("wait").exists():
            Path("waiting").touch()
            time.sleep(0.02)


parser = argparse.ArgumentParser()
parser.add_argument("--copy")
parser.add_argument("--devices", type=int, default=1)
devices = parser.parse_args().devices

lightning.seed_everything(3)
module, (train, validation) = build({"notional_batch": 24, "lr": 0.01})
trainer = isobatch.Trainer(
    max_epochs=3,
    devices=devices,
    logger=WandbLogger(),
    callbacks=[Hold(), EarlyStopping("val_loss")],
    log_every_n_steps=2,
    enable_progress_bar=False,
)
trainer.fit(module, train, validation)
