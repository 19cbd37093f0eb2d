"""Shares this machine's devices among an agent's trials."""

import os
import secrets
import threading
from collections import Counter
from dataclasses import dataclass
from typing import get_args

import psutil

from isobatch.units import format_bytes
from isosweep import host
from isosweep.agent.device_discovery import gpu_problems
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import AgentInfo, Card, Usage
from isosweep.sweepfile.sections import Precision
from isosweep.trial.messages import DeviceInventory, Gpu, Resources

CUDA_CONTEXT_BYTES = 768 * 2**20
"""The room left in each share of a GPU for its process's CUDA context, which the limit on tensors does not count."""
_MIN_FREE_SHARE = 0.9
"""The part of a trial's memory that must be free, or else running out of it may be another process's doing."""


@dataclass(frozen=True)
class DeviceLimits:
    """Says which devices an agent may use, and how. Slurm jobs store the field names, in `posting.json`."""

    devices: str | None = None
    """The devices to use: `cpu`, or GPU indices or UUIDs between commas. The default is the agent's `share`."""
    devices_per_trial: int | None = None
    """The number of devices that each trial gets, in place of the number that its sweep asks for."""
    memory_limit: int | None = None
    """The bytes that the agent's trials may use together on each device."""
    max_micro_batch: float | None = None
    share: tuple[int, int] = (0, 1)
    """The agent's share of the machine: (i, n) for agent i, counting from 0, of n that divide it among them."""
    trials_per_device: int = 1
    cpus: int | None = None
    """The number of cores to divide among the slots. By default it is all that this process may use."""


class DevicePool:
    """Hands out slots on devices to trials. It is safe to use from several threads.

    Each GPU has `trials_per_device` slots. With no GPU the CPU has that many, and a trial that asks for several devices
    runs that many ranks in one slot.
    """

    def __init__(self, inventory: DeviceInventory, limits: DeviceLimits) -> None:
        if not inventory.torch_works:
            raise SweepError(inventory.problems[0])
        self._limits = limits
        self._changed = threading.Condition()
        self.gpus = _select_gpus(inventory.gpus, limits)
        if not self.gpus and (limits.devices or "").lower() != "cpu" and (problems := gpu_problems(inventory)):
            how = "To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing, or give an agent --devices cpu."
            raise SweepError(" ".join([*problems, how]))
        devices: list[Gpu | None] = list(self.gpus) if self.gpus else [None]  # None stands for the CPU.
        self._free_slots = Counter(dict.fromkeys(devices, limits.trials_per_device))
        self.slots = self._free_slots.total()
        whole_gpus = [gpu for gpu in self.gpus if not gpu.is_mig]  # NCCL does not join MIG instances.
        self._max_slots_per_trial = max(1, len(whole_gpus))
        self._check_limits()

    def __str__(self) -> str:
        names = ", ".join(str(gpu) for gpu in self.gpus) or "the CPU"
        if self._limits.trials_per_device > 1:
            return f"{names}, {self._limits.trials_per_device} trials to a device"
        return names

    @property
    def precisions(self) -> list[str]:
        """The precisions that every device supports."""
        return _precisions_of(self.gpus)

    @property
    def memory(self) -> int:
        """The bytes that a trial may use on the smallest device."""
        return self._memory_of(self.gpus)

    def supports(self, precision: str) -> bool:
        """Return whether any device can run that precision."""
        return bool(self._capable_devices(precision))

    def cards(self) -> list[Card]:
        """Describe each GPU as it is now, or none if they are all alike."""
        if len({(gpu.total_bytes, gpu.bf16) for gpu in self.gpus}) < 2:
            return []
        return [
            Card(memory=self._memory_of([gpu]), precisions=_precisions_of([gpu]), is_free=self._free_slots[gpu] > 0)
            for gpu in self.gpus
        ]

    def describe(self, name: str, sweep: str | None) -> AgentInfo:
        """Return what the controller is told about an agent with these devices. Each call makes a new agent id."""
        return AgentInfo(
            id=secrets.token_hex(8),
            name=name,
            sweep=sweep,
            devices=str(self),
            slots=self._max_slots_per_trial if self.gpus else None,
            devices_per_trial=self._limits.devices_per_trial,
            memory=self.memory,
            precisions=self.precisions,
            cards=self.cards(),
            usage=self.usage(),
        )

    def usage(self) -> list[Usage]:
        """Measure each device's memory use and utilisation, by all processes."""
        if not self.gpus:
            memory = psutil.virtual_memory()
            used = memory.total - memory.available
            return [Usage(device="CPU", total=memory.total, used=used, utilisation=round(psutil.cpu_percent()))]
        return [_gpu_usage(gpu) for gpu in self.gpus]

    def wait_for_free_slot(self) -> None:
        """Wait until a trial that asks for one device could start."""
        with self._changed:
            self._changed.wait_for(lambda: self._find_slots(1))

    def take(self, devices: int, timeout: float | None = None, precision: str = "32-true") -> Resources | None:
        """Reserve slots for a trial that asks for `devices`, or return None if they are not free within the timeout.

        If the agent has fewer GPUs of that precision, the trial gets them all, which gives the same result.
        """
        with self._changed:
            slots = self._changed.wait_for(lambda: self._find_slots(devices, precision), timeout)
            if not slots:
                return None
            self._free_slots.subtract(slots)
        gpus = [gpu for gpu in slots if gpu is not None]
        cores = self._cores_for(len(slots))
        free_shares = self._free_shares(gpus)
        user_threads = os.environ.get("OMP_NUM_THREADS", "")
        return Resources(
            gpus=tuple(gpu.visible_as for gpu in gpus),
            ranks=len(gpus) or self._limits.devices_per_trial or devices,
            threads=int(user_threads) if user_threads.isdigit() else cores,
            cores=cores,
            memory_limit=self._memory_limit(gpus),
            max_micro_batch=self._limits.max_micro_batch,
            has_free_memory=all(share is not None and share >= 1 for share in free_shares),
            has_taken_memory=bool(gpus) and any(share is not None and share < _MIN_FREE_SHARE for share in free_shares),
            memory=self._memory_of(gpus),
        )

    def release(self, resources: Resources) -> None:
        """Free the slots of a trial that has ended."""
        with self._changed:
            for device in self._free_slots:
                if device is None or device.visible_as in resources.gpus:
                    self._free_slots[device] += 1
            self._changed.notify_all()

    def _check_limits(self) -> None:
        """Raise `InputError` if no trial could run within the limits."""
        limits = self._limits
        if self.gpus and (limits.devices_per_trial or 1) > self._max_slots_per_trial:
            raise InputError(
                f"--devices-per-trial is {limits.devices_per_trial}, but a trial can have "
                f"{self._max_slots_per_trial} GPU(s) here."
            )
        if self.memory <= 0:
            raise InputError(
                f"--trials-per-device {limits.trials_per_device} leaves no memory for tensors, since each trial needs "
                f"{format_bytes(CUDA_CONTEXT_BYTES)} for CUDA itself. Lower it."
            )

    def _capable_devices(self, precision: str) -> list[Gpu | None]:
        return [device for device in self._free_slots if device is None or precision in _precisions_of([device])]

    def _find_slots(self, devices: int, precision: str = "32-true") -> list[Gpu | None]:
        """Return the largest and then the least busy devices for a trial, or an empty list if too few are free."""
        capable = self._capable_devices(precision)
        whole = [device for device in capable if device is None or not device.is_mig]
        count = min(self._limits.devices_per_trial or devices, max(1, len(whole)))
        candidates = [device for device in (whole if count > 1 else capable) if self._free_slots[device]]
        candidates.sort(
            key=lambda device: (device.total_bytes if device else 0, self._free_slots[device]), reverse=True
        )
        return candidates[:count] if len(candidates) >= count else []

    def _cores_for(self, slots: int) -> int:
        """Return the cores that go with that many slots, when the slots of all agents divide the machine evenly."""
        cores = self._limits.cpus or host.cpu_count()
        _, agents = self._limits.share
        return max(1, cores * slots // (self.slots * agents))

    def _free_shares(self, gpus: list[Gpu]) -> list[float | None]:
        """Return each device's free memory over what a trial may use of it, or None where that is not known."""
        limit = self._memory_limit(gpus)
        if not gpus:
            return [None if limit is None else psutil.virtual_memory().available / limit]
        shares: list[float | None] = []
        for gpu in gpus:
            used, _ = host.gpu_usage(gpu.uuid)
            allowed = max(1, min(limit or gpu.total_bytes, gpu.total_bytes - CUDA_CONTEXT_BYTES))
            shares.append(None if used is None else (gpu.total_bytes - used) / allowed)
        return shares

    def _memory_of(self, gpus: list[Gpu]) -> int:
        """Return the bytes that a trial may use on the smallest of these GPUs, or on the CPU."""
        smallest = min((gpu.total_bytes for gpu in gpus), default=host.memory_bytes())
        limit = self._memory_limit(gpus)
        return smallest if limit is None else min(smallest, limit)

    def _memory_limit(self, gpus: list[Gpu]) -> int | None:
        """Return the bytes that one trial may use on each of these GPUs, or on the CPU. None means no limit."""
        trials = self._limits.trials_per_device
        limit = self._limits.memory_limit
        if trials == 1:
            return limit
        if gpus:
            available = min(gpu.total_bytes for gpu in gpus) - trials * CUDA_CONTEXT_BYTES
        else:
            available = host.memory_bytes() // 2  # Much of what a trial holds on the CPU is not tensors.
        if limit:
            available = min(available, limit)
        return available // trials


def _select_gpus(gpus: list[Gpu], limits: DeviceLimits) -> list[Gpu]:
    """Return the GPUs that `--devices` names, or else this agent's share of them."""
    if limits.devices is None:
        return _share_of([gpu for gpu in gpus if gpu.problem is None], *limits.share)
    if limits.devices.lower() == "cpu":
        return []
    named = [_find_gpu(gpus, name.strip()) for name in limits.devices.split(",")]
    return list(dict.fromkeys(named))


def _share_of(gpus: list[Gpu], index: int, agents: int) -> list[Gpu]:
    """Return the GPUs of agent `index` when they are dealt out in turn. With too few, several agents get the same."""
    if not gpus:
        return []
    if index >= len(gpus):
        return [gpus[index % len(gpus)]]
    return gpus[index::agents]


def _find_gpu(gpus: list[Gpu], name: str) -> Gpu:
    """Return the GPU with that index or UUID. As in CUDA_VISIBLE_DEVICES, an unambiguous start of a UUID will do."""
    matches = [gpu for index, gpu in enumerate(gpus) if name in (str(index), gpu.uuid)]
    if not matches and len(name) > len("GPU-"):
        matches = [gpu for gpu in gpus if gpu.uuid.startswith(name)]
    if len(matches) != 1:
        visible = f"the visible GPUs are 0 to {len(gpus) - 1}" if gpus else "no GPU is visible"
        raise InputError(f"--devices names {name!r}, but {visible}. List indices such as 0,1, or UUIDs, or write cpu.")
    if matches[0].problem is not None:
        raise InputError(f"--devices names {matches[0]}, which torch cannot use: {matches[0].problem}")
    return matches[0]


def _precisions_of(gpus: list[Gpu]) -> list[str]:
    """Return the precisions that all these GPUs support. With none, they are the CPU's."""
    has_bf16 = all(gpu.bf16 for gpu in gpus)
    return [name for name in get_args(Precision) if has_bf16 or "bf16" not in name]


def _gpu_usage(gpu: Gpu) -> Usage:
    used, utilisation = host.gpu_usage(gpu.uuid)
    return Usage(device=str(gpu), total=gpu.total_bytes, used=used, utilisation=utilisation)
