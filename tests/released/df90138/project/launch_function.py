"""Launches a sweep of a function, whose pickle names the modules that define `report` and `Trainer`."""

import lightning
from noisy import QUIET, SCHEDULE, build

import isosweep
from isobatch import Trainer
from isosweep import report


def train(config):
    lightning.seed_everything(0)
    module, loaders = build(config)
    trainer = Trainer(**SCHEDULE, **QUIET)
    trainer.fit(module, *loaders)
    report(last_loss=trainer.callback_metrics["loss"].item())


if __name__ == "__main__":
    isosweep.launch("function.yaml", function=train)
