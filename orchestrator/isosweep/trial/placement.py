"""Finds out whether torchrun or srun has started this process as one rank of several, and where the others are."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from isosweep.errors import InputError

RANK_VARIABLE = re.compile(
    r"(LOCAL_|NODE_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
    r"|SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NTASKS.*|TASKS_PER_NODE|NNODES|JOB_NUM_NODES|STEP_NUM_.*)"
    r"|(TORCHELASTIC|OMPI_COMM_WORLD|MV2_COMM_WORLD|PMI|PMIX|JSM_NAMESPACE)_.*"
)
"""Matches the variables by which torchrun, Slurm, MPI or LSF tell a process that it is one rank of their job."""


@dataclass(frozen=True)
class Placement:
    """Says which rank of a launcher's job this process is."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    """The number of ranks on this machine."""
    node_rank: int
    variables: dict[str, str]
    """The launcher's variables. A trial's process gets them only through here."""


def find_placement(environment: Mapping[str, str]) -> Placement | None:
    """Return this process's place, or None unless it is one of several ranks.

    torchrun's variables come first, since srun may have started one torchrun on each machine.
    """
    variables = {
        name: value
        for name, value in environment.items()
        if RANK_VARIABLE.fullmatch(name) or name in ("MASTER_ADDR", "MASTER_PORT")
    }
    try:
        if "RANK" in environment and "WORLD_SIZE" in environment:
            return _under_torchrun(variables)
        if "SLURM_STEP_NUM_TASKS" in environment:
            return _under_srun(variables)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The variables that place this process among its ranks are incomplete or wrong ({error}). Start it with "
            "torchrun or srun, or unset RANK and WORLD_SIZE."
        ) from None
    return None


def _under_torchrun(variables: dict[str, str]) -> Placement | None:
    if int(variables["WORLD_SIZE"]) < 2:
        return None
    if missing := {"MASTER_ADDR", "MASTER_PORT"} - variables.keys():
        raise KeyError(min(missing))
    return Placement(
        rank=int(variables["RANK"]),
        world_size=int(variables["WORLD_SIZE"]),
        local_rank=int(variables.get("LOCAL_RANK", 0)),
        local_size=int(variables.get("LOCAL_WORLD_SIZE", 1)),
        node_rank=int(variables.get("GROUP_RANK", 0)),
        variables=variables,
    )


def _under_srun(variables: dict[str, str]) -> Placement | None:
    if int(variables["SLURM_STEP_NUM_TASKS"]) < 2:
        return None
    return Placement(
        rank=int(variables["SLURM_PROCID"]),
        world_size=int(variables["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(variables["SLURM_LOCALID"]),
        local_size=len(variables["SLURM_GTIDS"].split(",")),
        node_rank=int(variables["SLURM_NODEID"]),
        variables=variables,
    )
