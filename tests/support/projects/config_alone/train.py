"""A script whose settings are all in a config file, and whose metric goes only to TensorBoard."""

import argparse
from pathlib import Path

import yaml
from tensorboardX import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("--conf_file", default="confs/default.yaml")
parser.add_argument("--log_dir", default="runs/baseline")
args = parser.parse_args()
config = yaml.safe_load(Path(args.conf_file).read_text())

weight = 0.0
with SummaryWriter(args.log_dir) as writer:
    for epoch in range(config["training"]["n_epochs"]):
        for _ in range(0, 64, config["training"]["batch_size"]):
            weight -= config["opt"]["lr"] * 2 * (weight - config["target"])
        writer.add_scalar("train/weight", weight, epoch)
        writer.add_scalar("valid/loss", (weight - config["target"]) ** 2, epoch)
