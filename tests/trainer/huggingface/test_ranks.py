"""Tests that two ranks under torchrun, with unequal limits, each compute what one device does."""

import os
import subprocess
import sys

import pytest
import torch

from support import trainer_ranks
from support.paths import REPOSITORY

_FEW = ["class weights and counters", "its own backward pass"]
_KINDS = ["BatchNorm", "in-batch negatives", "every kind of draw", "logged functions of means", "a queue"]
_OTHERS = [name for name in (*trainer_ranks.ALL_TASKS, *_KINDS) if name not in _FEW]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "names", [pytest.param(_FEW, marks=pytest.mark.slow), pytest.param(_OTHERS, marks=pytest.mark.long)]
)
def test_each_rank_ends_with_one_devices_weights_logs_and_predictions(tmp_path, names):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*launcher, *rendezvous, "-m", "support.trainer_ranks", str(tmp_path), *names]
    subprocess.run(command, cwd=REPOSITORY / "tests", env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    by_rank = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2)]
    for name in names:
        reference = trainer_ranks.run(name)
        for outcomes in by_rank:
            outcomes[name].assert_matches(reference)
