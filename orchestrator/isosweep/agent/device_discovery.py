"""Finds this machine's GPUs, and what keeps torch from using any of them."""

import os
from dataclasses import replace

from isosweep import host, torch_companions
from isosweep.agent import processes
from isosweep.errors import SweepError
from isosweep.trial.messages import DeviceInventory, TrialEnded


def gpu_problems(inventory: DeviceInventory) -> list[str]:
    """Return a message for each GPU that torch cannot use, or one for all. GPUs that the user hid are no problem."""
    if inventory.gpus:
        return [f"torch cannot use {gpu}: {gpu.problem}" for gpu in inventory.gpus if gpu.problem]
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if are_hidden or not inventory.torch_works or not host.has_nvidia_gpu():
        return []
    return [f"This machine has an NVIDIA GPU, with driver {host.driver_version()}, but {inventory.cuda_error}"]


def list_devices(with_free_memory: bool = False) -> DeviceInventory:
    """Return the devices as a trial would find them. It asks a new process, since the agent never imports torch."""
    names = names_with_mig(os.environ.get("CUDA_VISIBLE_DEVICES"), host.gpu_cards())
    if not names:
        return _take_inventory(with_free_memory)
    # CUDA shows a process one MIG instance at most, and then nothing else, so each device needs a process of its own.
    inventories = [_take_inventory(with_free_memory, CUDA_VISIBLE_DEVICES=name) for name in names]
    gpus = [gpu for inventory in inventories for gpu in inventory.gpus]
    return replace(inventories[0], gpus=gpus)


def names_with_mig(visible_devices: str | None, cards: list[tuple[str, list[str]]]) -> list[str]:
    """Return the names of the visible devices, with each card that MIG has divided replaced by its instances.

    `visible_devices` is the value of CUDA_VISIBLE_DEVICES, and `cards` has each card's UUID and those of its instances.
    The result is empty if no visible device is a MIG instance.
    """
    instances_of: dict[str, list[str]] = {}
    for index, (uuid, instances) in enumerate(cards):
        instances_of[str(index)] = instances_of[uuid] = instances or [uuid]  # CUDA may count cards in another order.
    if visible_devices is None:
        entries = [uuid for uuid, _ in cards]
    else:
        entries = [entry.strip() for entry in visible_devices.split(",")]
    names: list[str] = []
    for entry in entries:
        if entry:
            names += instances_of.get(entry) or [entry]
    has_mig = any(name.startswith("MIG-") for name in names)
    return names if has_mig else []


def _take_inventory(with_free_memory: bool, **variables: str) -> DeviceInventory:
    """Return the devices that a new process sees with these extra environment variables."""
    result = processes.call("isosweep.trial.inventory:run", with_free_memory, **variables)
    if isinstance(result, TrialEnded):
        failure = f"Cannot look at this machine's devices. {result.outcome.error}"
        raise SweepError(" ".join([failure, *torch_companions.mismatches()]))
    assert isinstance(result, DeviceInventory)
    return result
