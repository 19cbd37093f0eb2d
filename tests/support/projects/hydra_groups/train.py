"""A Hydra project with config groups, whose script names none of its classes."""

import hydra
from hydra.utils import instantiate


@hydra.main(version_base="1.3", config_path="configs", config_name="train")
def main(config):
    trainer = instantiate(config.trainer)
    trainer.fit(instantiate(config.model), instantiate(config.data))


if __name__ == "__main__":
    main()
