"""Looking at the devices and the install from a throwaway process, since looking starts CUDA."""

import os
import sys
from importlib import import_module, metadata

from isosweep.trial.messages import Channel, DeviceInventory, Gpu, TaskResult


def run(with_free_memory: bool, channel: Channel) -> None:
    try:
        import_module("isosweep.trial.recipe_runner")
    except Exception as error:
        problem = f"torch, Lightning or wandb cannot be loaded ({error}). Reinstall isosweep in a new environment."
        channel.send(DeviceInventory(problems=[problem], torch_works=False))
        return
    channel.send(DeviceInventory(_gpus(with_free_memory), _torchaudio_problems()))


def loaded_files(_: None, channel: Channel) -> None:
    """Name the files of the modules that the fork server has imported."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    channel.send(TaskResult({"files": [file for file in files if isinstance(file, str)]}, ""))


def _gpus(with_free_memory: bool) -> list[Gpu]:
    import torch

    listed = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if entry.strip()]
    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        found = torch.cuda.get_device_properties(index)
        free = torch.cuda.mem_get_info(index)[0] if with_free_memory else None  # takes a context on that GPU
        visible_as = listed[index] if listed else str(index)
        uuid = visible_as if visible_as.startswith("MIG-") else f"GPU-{found.uuid}"
        gpus.append(Gpu(visible_as, found.name, uuid, found.total_memory, free, found.major >= 8))
    return gpus


def _torchaudio_problems() -> list[str]:
    try:
        import_module("torchaudio")
    except Exception as error:
        return [
            f"torchaudio cannot load beside torch {metadata.version('torch')} ({str(error).splitlines()[0]}), so the "
            "hubert recipe will fail. Install both from one index: pip install --force-reinstall torch torchaudio."
        ]
    return []
