"""Lists the GPUs and checks the install. This starts CUDA, so it runs in a process that is then thrown away."""

import os
import re
import sys
from importlib import import_module

from isosweep import private_names, torch_companions
from isosweep.trial.messages import Channel, DeviceInventory, Gpu, TaskResult


def run(with_free_memory: bool, channel: Channel) -> None:
    """Send the GPUs that a trial would see, and the problems with its libraries."""
    if problem := _why_no_trial_can_run():
        channel.send(DeviceInventory(problems=[problem], torch_works=False))
        return
    gpus = _list_gpus(with_free_memory)
    problems = private_names.wandb_problems()
    channel.send(DeviceInventory(gpus, problems, cuda_error=None if gpus else _cuda_error()))


def loaded_files(_: None, channel: Channel) -> None:
    """Send the files of the modules that the fork server has imported."""
    files = set()
    for module in list(sys.modules.values()):
        # Reading `module.__file__` could make a lazy module load itself.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str):
            files.add(file)
    channel.send(TaskResult({"files": list(files)}, ""))


def _why_no_trial_can_run() -> str | None:
    """Return what is wrong with the libraries that every trial needs, with the remedy, or None if nothing is."""
    try:
        if problems := private_names.training_problems():
            return " ".join(problems)
        import_module("isosweep.trial.recipe.runner")
    except Exception as error:
        if causes := torch_companions.mismatches():
            return " ".join(["torch, Lightning or wandb cannot be loaded.", *causes])
        return f"torch, Lightning or wandb cannot be loaded ({error}). Install isosweep in a new environment."
    return None


def _list_gpus(with_free_memory: bool) -> list[Gpu]:
    """Return the visible GPUs. Reading a GPU's free memory creates a CUDA context on it, so that is optional."""
    import torch

    try:
        torch.cuda.init()  # Under Lightning, `is_available` asks only NVML, which any driver satisfies.
    except (RuntimeError, AssertionError):
        return []
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    visible = [entry.strip() for entry in entries if entry.strip()]
    gpus = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        problem = _missing_kernels(properties.major, properties.minor)
        free_bytes = torch.cuda.mem_get_info(index)[0] if with_free_memory and problem is None else None
        visible_as = visible[index] if visible else str(index)
        uuid = visible_as if visible_as.startswith("MIG-") else f"GPU-{properties.uuid}"
        supports_bf16 = properties.major >= 8
        gpus.append(Gpu(visible_as, properties.name, uuid, properties.total_memory, free_bytes, supports_bf16, problem))
    return gpus


def _missing_kernels(major: int, minor: int) -> str | None:
    """Return why this torch cannot run on a GPU of that compute capability, or None if it can."""
    import torch

    architectures = torch.cuda.get_arch_list()
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    for kind, built_major, built_minor in builds:
        # Machine code runs only within its major version. PTX, which is `compute`, is compiled for any later GPU.
        if (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major):
            return None
    if not builds:  # It is not a build for NVIDIA's GPUs.
        return None
    return (
        f"its compute capability is {major}.{minor}, and torch {torch.__version__} was built for "
        f"{', '.join(architectures)}. Install a torch that supports it."
    )


def _cuda_error() -> str:
    """Return why torch sees no GPU, with the fix."""
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install one that was built with it."
    reason = f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, and cannot start CUDA here."
    fix = "Update the driver and restart the machine, or install a torch that was built for an older CUDA."
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        fix += f" Check too that CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']} names a GPU."
    return f"{reason} {fix}"
