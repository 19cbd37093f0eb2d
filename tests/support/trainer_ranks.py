"""Runs Hugging Face tasks and unchanged kinds on each rank under torchrun, and saves every rank's outcomes.

The arguments are a folder, and then the names of the tasks and kinds.
"""

import os
import sys
from pathlib import Path

import torch

from support import trainer_kinds, trainer_tasks
from support.ranks import avoid_preemption

ALL_TASKS = {name: task for name, (_, task) in trainer_tasks.TASKS.items()} | trainer_tasks.RANDOM_TASKS


def run(name, **options):
    if name in ALL_TASKS:
        return trainer_tasks.adapted(ALL_TASKS[name], **options)
    return trainer_kinds.train(name, **options)


if __name__ == "__main__":
    avoid_preemption()
    folder, *names = sys.argv[1:]
    rank = int(os.environ["RANK"])
    outcomes = {name: run(name, max_micro_batch=4 + rank) for name in names}
    torch.save(outcomes, Path(folder) / f"{rank}.pt")
    torch.distributed.destroy_process_group()
