"""A Hydra application that logs through Lightning's logger, from a folder of Hydra's choosing."""

import hydra
from hydra.core.config_store import ConfigStore
from lightning.pytorch.loggers import WandbLogger

ConfigStore.instance().store("config", {"rate": 99, "epochs": 6, "hydra": {"job": {"chdir": True}}})


@hydra.main(config_name="config", version_base=None)
def main(config):
    logger = WandbLogger()
    for epoch in range(config.epochs):
        logger.log_metrics({"loss": config.rate + abs(epoch - 3), "epoch": epoch}, step=epoch)
        print("finished epoch", epoch)


if __name__ == "__main__":
    main()
