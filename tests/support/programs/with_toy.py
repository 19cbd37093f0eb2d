"""The toy recipe as a script that trains with our trainer."""

import argparse

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from toy import build

import isobatch
import isosweep


class Reporting(lightning.Callback):
    def on_validation_end(self, trainer, module):
        isosweep.report(trainer.callback_metrics["val_loss"])


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--notional_batch", type=int)

lightning.seed_everything(0)
module, (train, validation) = build(vars(parser.parse_args()))
trainer = isobatch.Trainer(
    max_steps=20,
    val_check_interval=5,
    check_val_every_n_epoch=None,
    num_sanity_val_steps=0,
    callbacks=[Reporting(), ModelCheckpoint("checkpoints", "best", "val_loss")],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(module, train, validation)
