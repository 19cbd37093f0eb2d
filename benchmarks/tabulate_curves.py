"""Trains the grids of learning curves that search.py replays, and writes them to tables/."""

import csv
import sys
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from launching import ROOT, launched

VALIDATIONS = 6
GRIDS = {
    "seq2seq": ("sweeps/examples/seq2seq.yaml", (16, 256), (1e-3, 1e-1), {"width": {"value": 32}}),
    "hubert": ("sweeps/hubert.yaml", (8, 128), (2e-4, 2e-2), {}),
}


def train(name):
    file, batches, rates, pinned = GRIDS[name]
    sweep = YAML(typ="safe").load(ROOT / file)
    sweep.pop("run_cap", None)
    del sweep["limits"]
    sweep["parameters"] |= pinned | {
        "notional_batch": {"values": [round(batch) for batch in np.geomspace(*batches, 9)]},
        "lr": {"values": [float(f"{rate:.3g}") for rate in np.geomspace(*rates, 12)]},
    }
    sweep["training"] |= {"validations": VALIDATIONS, "lr_scaling": "none"}
    return launched(sweep | {"method": "grid"}, [["--cpus=1"]] * 2)[2].trials


for name in sys.argv[1:] or GRIDS:
    trials = train(name)
    with (Path(__file__).with_name("tables") / f"{name}.csv").open("w") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["notional_batch", "lr", *(f"val_loss_{n + 1}" for n in range(VALIDATIONS))])
        table.writerows([t.params["notional_batch"], t.params["lr"], *(f"{v:.6g}" for v in t.curve)] for t in trials)
