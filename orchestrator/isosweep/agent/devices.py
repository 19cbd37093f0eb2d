"""This agent's devices, and which trial has which."""

import os
import secrets
import threading
from dataclasses import dataclass
from typing import get_args

import psutil

from isosweep import machine
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agents import AgentInfo
from isosweep.sweepfile.training import Precision
from isosweep.trial.job import Gpu, Resources, Survey


@dataclass(frozen=True)
class Limits:
    """What the command line says about devices."""

    devices: str | None = None
    devices_per_trial: int | None = None
    memory_limit: int | None = None
    max_micro_batch: float | None = None
    share: tuple[int, int] = (0, 1)
    """(i, n): this is the i-th of n agents that divide the machine among them."""


class Pool:
    """A slot per GPU, or one slot on the CPU, where a trial of several devices runs that many processes."""

    def __init__(self, survey: Survey, limits: Limits) -> None:
        if not survey.torch_works:
            raise SweepError(survey.problems[0])
        self._limits = limits
        self.gpus = _chosen(survey.gpus, limits)
        self._free: list[Gpu | None] = [*self.gpus] or [None]
        self.slots = len(self._free)
        self._changed = threading.Condition()
        if self.gpus and (limits.devices_per_trial or 1) > self.slots:
            raise InputError(
                f"--devices-per-trial is {limits.devices_per_trial}, but this agent has {self.slots} GPU(s)."
            )

    def __str__(self) -> str:
        return ", ".join(f"GPU {gpu.visible_as} ({gpu.name})" for gpu in self.gpus) or "the CPU"

    @property
    def precisions(self) -> list[str]:
        return [name for name in get_args(Precision) if "bf16" not in name or all(gpu.bf16 for gpu in self.gpus)]

    @property
    def memory(self) -> int:
        """What a trial may use on the smallest device."""
        least = min((gpu.total_bytes for gpu in self.gpus), default=psutil.virtual_memory().total)
        return min(least, self._limits.memory_limit or least)

    def describe(self, name: str, sweep: str | None) -> AgentInfo:
        return AgentInfo(
            id=secrets.token_hex(8),
            name=name,
            sweep=sweep,
            devices=str(self),
            slots=len(self.gpus) or None,
            devices_per_trial=self._limits.devices_per_trial,
            memory=self.memory,
            precisions=self.precisions,
        )

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._free) >= self._slots_for(1))

    def take(self, devices: int, timeout: float | None = None) -> Resources | None:
        """Room for a trial that asks for `devices`. With fewer GPUs it gets them all, which gives the same result."""
        count, limits = self._slots_for(devices), self._limits
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._free) >= count, timeout):
                return None
            taken, self._free = self._free[:count], self._free[count:]
        own = os.environ.get("OMP_NUM_THREADS", "")
        return Resources(
            gpus=tuple(gpu.visible_as for gpu in taken if gpu),
            ranks=count if self.gpus else limits.devices_per_trial or devices,
            threads=int(own) if own.isdigit() else machine.cpu_count() * count // (self.slots * limits.share[1]),
            memory_limit=limits.memory_limit,
            max_micro_batch=limits.max_micro_batch,
        )

    def give_back(self, resources: Resources) -> None:
        with self._changed:
            self._free += [gpu for gpu in self.gpus if gpu.visible_as in resources.gpus] or [None]
            self._changed.notify_all()

    def _slots_for(self, devices: int) -> int:
        return min(self._limits.devices_per_trial or devices, self.slots)


def _chosen(gpus: list[Gpu], limits: Limits) -> list[Gpu]:
    if limits.devices is None:
        index, agents = limits.share
        return gpus[index::agents] or [gpus[index % len(gpus)]] if gpus else []
    if limits.devices.lower() == "cpu":
        return []
    by_name = {name: gpu for index, gpu in enumerate(gpus) for name in (str(index), gpu.uuid)}
    wanted = [name.strip() for name in limits.devices.split(",")]
    for name in wanted:
        if name not in by_name:
            visible = f"the visible GPUs are 0 to {len(gpus) - 1}" if gpus else "no GPU is visible"
            raise InputError(f"--devices names {name!r}, but {visible}. List indices such as 0,1, or write cpu.")
    return list(dict.fromkeys(by_name[name] for name in wanted))
