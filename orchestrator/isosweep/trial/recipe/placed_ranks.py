"""Joins the ranks of a recipe that torchrun or srun has placed. Their machines need share no folder."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from isosweep.errors import InputError
from isosweep.trial.messages import Job
from isosweep.trial.placement import Placement

_CHUNK_BYTES = 16 * 2**20
_FIRST_SLURM_PORT = 15000
_SLURM_PORTS = 10000


class _PlacedEnvironment(TorchElasticEnvironment):
    """Tells Lightning a rank's place, from the variables that `join` has set."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Allow machines with unequal numbers of ranks, which Lightning would refuse."""


def trainer_arguments(job: Job) -> dict[str, Any]:
    """Return the arguments that give a trainer the job's place. Each process sees only its own GPU."""
    assert job.placement is not None
    device = torch.device("cuda", 0) if job.resources.gpus else torch.device("cpu")
    # Lightning looks a rank's device up by its local rank.
    devices = [device] * (job.placement.local_rank + 1)
    strategy = DDPStrategy(parallel_devices=devices, cluster_environment=_PlacedEnvironment())
    return {"strategy": strategy, "devices": 1}


def join(job: Job) -> Job:
    """Wait for all ranks, and return the job with rank 0's failed modes, and its checkpoint to resume from.

    Raises `InputError` if the ranks were given different settings.
    """
    assert job.placement is not None
    _set_torchrun_variables(job.placement)
    backend = "nccl" if job.resources.gpus else "gloo"
    distributed.init_process_group(backend, rank=job.placement.rank, world_size=job.placement.world_size)
    host_group = distributed.new_group(backend="gloo")

    settings = (job.sweep.keys_that_decide_results, job.params)
    all_settings, checkpoints = zip(*_gather((settings, _describe(job.resume_from)), host_group), strict=True)
    for rank, other in enumerate(all_settings):
        if other != all_settings[0]:
            raise InputError(f"Ranks 0 and {rank} have different settings. Give all the same file and --set values.")
    job = replace(job, failed_modes=_gather(job.failed_modes, host_group)[0])
    if checkpoints[0] is None:
        return replace(job, resume_from=None)
    if len(set(checkpoints)) == 1:
        return job
    size, _ = checkpoints[0]
    return replace(job, resume_from=_copy_from_rank_zero(job, size, host_group))


def _set_torchrun_variables(place: Placement) -> None:
    """Describe this rank as torchrun does, also if srun has started it."""
    os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.world_size))
    os.environ.update(LOCAL_RANK=str(place.local_rank), GROUP_RANK=str(place.node_rank))
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    if "MASTER_PORT" not in os.environ:
        step = 100 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
        os.environ["MASTER_PORT"] = str(_FIRST_SLURM_PORT + step % (_SLURM_PORTS - 1))


def _gather(item: Any, group: Any) -> list[Any]:
    items = [None] * distributed.get_world_size()
    distributed.all_gather_object(items, item, group=group)
    return items


def _describe(file: Path | None) -> tuple[int, str] | None:
    """Return a file's size and digest."""
    if file is None:
        return None
    with file.open("rb") as stream:
        return file.stat().st_size, hashlib.file_digest(stream, "sha256").hexdigest()


def _copy_from_rank_zero(job: Job, size: int, group: Any) -> Path:
    """Send rank 0's checkpoint to all ranks, a chunk at a time, and return where this rank has it."""
    assert job.checkpoints is not None
    is_sender = distributed.get_rank() == 0
    file = job.resume_from if is_sender else job.checkpoints / "from-rank-0.ckpt"
    assert file is not None
    with file.open("rb" if is_sender else "wb") as stream:
        for start in range(0, size, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, size - start)
            chunk = bytearray(stream.read(length) if is_sender else length)
            distributed.broadcast(torch.frombuffer(chunk, dtype=torch.uint8), src=0, group=group)
            if not is_sender:
                stream.write(chunk)
    return file
