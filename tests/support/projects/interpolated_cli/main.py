"""A LightningCLI project whose optimizer's rate is an interpolation, and whose model's batch is linked."""

from lightning.pytorch.cli import LightningCLI


class Cli(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--base_rate", type=float)
        parser.link_arguments("data.init_args.batch_size", "model.init_args.batch_size")


if __name__ == "__main__":
    Cli(parser_kwargs={"parser_mode": "omegaconf"})
