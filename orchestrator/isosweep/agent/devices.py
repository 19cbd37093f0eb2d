"""This agent's devices, and which trial has which.

Finding this machine's devices, under the names that give each to a trial.
"""

import os
import secrets
import threading
from collections import Counter
from dataclasses import dataclass, replace
from typing import get_args

import psutil

from isobatch.units import format_bytes
from isosweep import host
from isosweep.agent import processes
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import AgentInfo, Usage
from isosweep.sweepfile import features
from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.sections import Precision
from isosweep.trial.messages import DeviceInventory, Gpu, Resources, TrialEnded

CONTEXT_BYTES = 768 * 2**20
"""Left in each share of a GPU for its process's CUDA context, which the limit on tensors does not count."""


@dataclass(frozen=True)
class DeviceLimits:
    """What the command line says about devices."""

    devices: str | None = None
    devices_per_trial: int | None = None
    memory_limit: int | None = None
    max_micro_batch: float | None = None
    share: tuple[int, int] = (0, 1)
    """(i, n): this is the i-th of n agents that divide the machine among them."""
    trials_per_device: int = 1
    cpus: int | None = None


class DevicePool:
    """`trials_per_device` slots on each GPU, or on the CPU, where a trial of several devices runs that many ranks."""

    def __init__(self, survey: DeviceInventory, limits: DeviceLimits) -> None:
        if not survey.torch_works:
            raise SweepError(survey.problems[0])
        self._limits = limits
        self.gpus = _chosen(survey.gpus, limits)
        devices: list[Gpu | None] = [*self.gpus]
        self._free = Counter(dict.fromkeys(devices or [None], limits.trials_per_device))
        self.slots = self._free.total()
        self.width = len([gpu for gpu in self.gpus if not gpu.is_mig]) or 1
        """The most slots that one trial can have. NCCL does not join MIG instances."""
        self._changed = threading.Condition()
        if self.gpus and (limits.devices_per_trial or 1) > self.width:
            raise InputError(
                f"--devices-per-trial is {limits.devices_per_trial}, but a trial can have {self.width} GPU(s) here."
            )
        if self.memory <= 0:
            raise InputError(
                f"--trials-per-device {limits.trials_per_device} leaves no memory for tensors, since each trial needs "
                f"{format_bytes(CONTEXT_BYTES)} for CUDA itself. Lower it."
            )

    def __str__(self) -> str:
        names = ", ".join(map(str, self.gpus)) or "the CPU"
        return names + f", {self._limits.trials_per_device} trials to a device" * (self._limits.trials_per_device > 1)

    @property
    def precisions(self) -> list[str]:
        return [name for name in get_args(Precision) if "bf16" not in name or all(gpu.bf16 for gpu in self.gpus)]

    @property
    def memory(self) -> int:
        """What a trial may use on the smallest device."""
        least = min((gpu.total_bytes for gpu in self.gpus), default=host.memory_bytes())
        limit = self._memory_limit(self.gpus)
        return least if limit is None else min(least, limit)

    def describe(self, name: str, sweep: str | None) -> AgentInfo:
        return AgentInfo(
            id=secrets.token_hex(8),
            name=name,
            sweep=sweep,
            devices=str(self),
            slots=self.width if self.gpus else None,
            devices_per_trial=self._limits.devices_per_trial,
            memory=self.memory,
            precisions=self.precisions,
            usage=self.usage(),
            features=sorted(features.known(Sweep)),
        )

    def usage(self) -> list[Usage]:
        if not self.gpus:
            memory, busy = psutil.virtual_memory(), round(psutil.cpu_percent())
            return [Usage(device="CPU", total=memory.total, used=memory.total - memory.available, utilisation=busy)]
        return [
            Usage(device=str(gpu), total=gpu.total_bytes, used=used, utilisation=busy)
            for gpu in self.gpus
            for used, busy in [host.gpu_usage(gpu.uuid)]
        ]

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._pick(1))

    def take(self, devices: int, timeout: float | None = None) -> Resources | None:
        """Room for a trial that asks for `devices`. With fewer GPUs it gets them all, which gives the same result."""
        limits = self._limits
        with self._changed:
            if not (taken := self._changed.wait_for(lambda: self._pick(devices), timeout)):
                return None
            self._free.subtract(taken)
        gpus, own = [gpu for gpu in taken if gpu], os.environ.get("OMP_NUM_THREADS", "")
        cores = max(1, (limits.cpus or host.cpu_count()) * len(taken) // (self.slots * limits.share[1]))
        return Resources(
            gpus=tuple(gpu.visible_as for gpu in gpus),
            ranks=len(gpus) or limits.devices_per_trial or devices,
            threads=int(own) if own.isdigit() else cores,
            cores=cores,
            memory_limit=self._memory_limit(gpus),
            max_micro_batch=limits.max_micro_batch,
            has_free_memory=self._is_memory_free(gpus),
        )

    def give_back(self, resources: Resources) -> None:
        with self._changed:
            self._free.update([gpu for gpu in self._free if gpu is None or gpu.visible_as in resources.gpus])
            self._changed.notify_all()

    def _pick(self, devices: int) -> list[Gpu | None]:
        """A slot on each of the least busy devices; empty if too few have one free."""
        count = min(self._limits.devices_per_trial or devices, self.width)
        free = [gpu for gpu, slots in self._free.most_common() if slots and not (count > 1 and gpu and gpu.is_mig)]
        return free[:count] if len(free) >= count else []

    def _is_memory_free(self, gpus: list[Gpu]) -> bool:
        """Return whether a trial's share of each device is known not to be held by another process."""
        limit = self._memory_limit(gpus)
        if not gpus:
            return limit is not None and psutil.virtual_memory().available >= limit
        for gpu in gpus:
            used, _ = host.gpu_usage(gpu.uuid)
            share = min(limit or gpu.total_bytes, gpu.total_bytes - CONTEXT_BYTES)
            if used is None or gpu.total_bytes - used < share:
                return False
        return True

    def _memory_limit(self, gpus: list[Gpu]) -> int | None:
        """Trials that share the CPU divide half of its memory, since much of what they hold is not tensors."""
        trials, limit = self._limits.trials_per_device, self._limits.memory_limit
        if trials == 1:
            return limit
        rooms = [gpu.total_bytes - trials * CONTEXT_BYTES for gpu in gpus] or [host.memory_bytes() // 2]
        return min(*rooms, limit or rooms[0]) // trials


def _chosen(gpus: list[Gpu], limits: DeviceLimits) -> list[Gpu]:
    if limits.devices is None:
        index, agents = limits.share
        return gpus[index::agents] or [gpus[index % len(gpus)]] if gpus else []
    if limits.devices.lower() == "cpu":
        return []
    return list(dict.fromkeys(_named(gpus, name.strip()) for name in limits.devices.split(",")))


def _named(gpus: list[Gpu], name: str) -> Gpu:
    """By index, or as in CUDA_VISIBLE_DEVICES, by as much of a UUID as tells it from the others."""
    begun = [gpu for gpu in gpus if len(name) > len("GPU-") and gpu.uuid.startswith(name)]
    found = [gpu for index, gpu in enumerate(gpus) if name in (str(index), gpu.uuid)] or begun
    if len(found) != 1:
        visible = f"the visible GPUs are 0 to {len(gpus) - 1}" if gpus else "no GPU is visible"
        raise InputError(f"--devices names {name!r}, but {visible}. List indices such as 0,1, or UUIDs, or write cpu.")
    return found[0]


def list_devices(with_free_memory: bool = False) -> DeviceInventory:
    """CUDA shows a process one MIG instance at most, and then nothing else, so those are looked at one by one."""
    names = names_with_mig(os.environ.get("CUDA_VISIBLE_DEVICES"), host.gpu_cards())
    looks = [_look(with_free_memory, CUDA_VISIBLE_DEVICES=name) for name in names] or [_look(with_free_memory)]
    return replace(looks[0], gpus=[gpu for look in looks for gpu in look.gpus])


def names_with_mig(listed: str | None, cards: list[tuple[str, list[str]]]) -> list[str]:
    """The visible devices, with each card that is cut up replaced by its instances. Empty if none is an instance."""
    entries = [uuid for uuid, _ in cards] if listed is None else [entry.strip() for entry in listed.split(",")]
    instances = {key: own for index, (uuid, own) in enumerate(cards) for key in (str(index), uuid)}
    names = [name for entry in entries if entry for name in instances.get(entry) or [entry]]
    return names if any(name.startswith("MIG-") for name in names) else []


def _look(with_free_memory: bool, **variables: str) -> DeviceInventory:
    if isinstance(found := processes.call("isosweep.trial.inventory:run", with_free_memory, **variables), TrialEnded):
        raise SweepError(f"Cannot look at this machine's devices. {found.outcome.error}")
    assert isinstance(found, DeviceInventory)
    return found
