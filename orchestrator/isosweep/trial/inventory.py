"""Lists the GPUs and checks the install. This starts CUDA, so it runs in a process that is then thrown away."""

import os
import sys
from importlib import import_module

from isosweep import recipes
from isosweep.trial.messages import Channel, DeviceInventory, Gpu, TaskResult


def run(with_free_memory: bool, channel: Channel) -> None:
    """Send the GPUs that a trial would see, and the problems that would stop it or a built-in recipe."""
    try:
        import_module("isosweep.trial.recipe_runner")
    except Exception as error:
        problem = f"torch, Lightning or wandb cannot be loaded ({error}). Reinstall isosweep in a new environment."
        channel.send(DeviceInventory(problems=[problem], torch_works=False))
        return
    gpus = _list_gpus(with_free_memory)
    problems = []
    for name in recipes.BUILT_IN_RECIPES:
        problems += recipes.load_recipe(name).install_problems()
    channel.send(DeviceInventory(gpus, problems))


def loaded_files(_: None, channel: Channel) -> None:
    """Send the files of the modules that the fork server has imported."""
    files = set()
    for module in list(sys.modules.values()):
        # Reading `module.__file__` could make a lazy module load itself.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str):
            files.add(file)
    channel.send(TaskResult({"files": list(files)}, ""))


def _list_gpus(with_free_memory: bool) -> list[Gpu]:
    """Return the visible GPUs. Reading a GPU's free memory creates a CUDA context on it, so that is optional."""
    import torch

    if not torch.cuda.is_available():
        return []
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    visible = [entry.strip() for entry in entries if entry.strip()]
    gpus = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        free_bytes = torch.cuda.mem_get_info(index)[0] if with_free_memory else None
        visible_as = visible[index] if visible else str(index)
        uuid = visible_as if visible_as.startswith("MIG-") else f"GPU-{properties.uuid}"
        supports_bf16 = properties.major >= 8
        gpus.append(Gpu(visible_as, properties.name, uuid, properties.total_memory, free_bytes, supports_bf16))
    return gpus
