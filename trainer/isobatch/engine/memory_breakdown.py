"""Says what takes a device's memory in training, and what to change when one example does not fit."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isobatch.batches import containers
from isobatch.engine.optimizer_step import OptimizerStepMemory, state_bytes_after_step
from isobatch.memory import total_bytes, trained
from isobatch.step.runner import StepRunner
from isobatch.units import format_bytes

_FEATURE_ENCODER_NAMES = ("feature_extractor", "feature_encoder")


@dataclass(frozen=True)
class MemoryBreakdown:
    """Holds a device's memory by use, in bytes. The fields' names are keys in the output of `sweep probe --json`."""

    limit: int
    """The most bytes that tensors may take."""
    parameters: int
    """The module's parameters and buffers."""
    gradients: int
    optimizer: int
    """The optimizers' state, once every parameter has been stepped."""
    activations: int = 0
    """The bytes that a micro-batch adds at its peak, including its input."""
    optimizer_step: int = 0
    """The fewest bytes that an optimizer's step adds on a GPU, once the activations have been freed."""

    @property
    def fixed(self) -> int:
        """Return the bytes that do not depend on the size of the micro-batch."""
        return self.parameters + self.gradients + self.optimizer


def measure_fixed_memory(runner: StepRunner, is_training: bool) -> MemoryBreakdown:
    """Return the breakdown without activations, including gradients and optimizer state that do not exist yet."""
    parameters = runner.parameters()
    step_bytes = 0
    if is_training and runner.device.type == "cuda":
        step_bytes = max(map(OptimizerStepMemory(runner.memory).least_bytes, runner.runtime.optimizers), default=0)
    return MemoryBreakdown(
        optimizer_step=step_bytes,
        limit=runner.memory.capacity(),
        parameters=total_bytes([*parameters, *runner.module.buffers()]),
        gradients=total_bytes(trained(parameters)) if is_training else 0,
        optimizer=sum(_optimizer_state_bytes(optimizer) for optimizer in runner.runtime.optimizers),
    )


def explain_memory(
    breakdown: MemoryBreakdown, module: nn.Module, is_measured: bool, activation_checkpointing: bool
) -> str:
    """Return the message for a module of which one example does not fit: a table of the memory, and the remedies.

    Without `is_measured`, the example did not fit even when the limit was lifted, so the activations are a lower bound.
    """
    if not breakdown.gradients:
        heading = "One example does not fit in memory, even without gradients."
    elif breakdown.activations < breakdown.optimizer_step:
        heading = "The optimizer step does not fit in memory."
    elif activation_checkpointing:
        heading = "One example does not fit in memory, even with activation checkpointing."
    else:
        heading = "One example does not fit in memory."
    over = "" if is_measured else "over "
    table = {
        "parameters": format_bytes(breakdown.parameters),
        "gradients": format_bytes(breakdown.gradients),
        "optimizer state": format_bytes(breakdown.optimizer),
        "activations": over + format_bytes(breakdown.activations),
    }
    if breakdown.optimizer_step:
        table["optimizer step"] = format_bytes(breakdown.optimizer_step)
    table["total"] = over + format_bytes(breakdown.fixed + max(breakdown.activations, breakdown.optimizer_step))
    table["limit"] = format_bytes(breakdown.limit)

    lines = [heading]
    for name, size in table.items():
        lines.append(f"  {name:<16}{size:>16}")
    lines.append("Use a device with more memory, or one of these. They change the result, so none is applied for you.")
    for remedy, saved_bytes in _savings_by_remedy(breakdown, module).items():
        lines.append(f"  {remedy:<52} saves about {format_bytes(max(0, saved_bytes))}")
    return "\n".join(lines)


def _optimizer_state_bytes(optimizer: Optimizer) -> int:
    """Return the size of the state that the optimizer will hold once every parameter has been stepped."""
    total = 0
    for group in optimizer.param_groups:
        bytes_by_shape: dict[tuple[torch.Size, torch.dtype], int] = {}
        for parameter in group["params"]:
            if optimizer.state.get(parameter):
                total += total_bytes(containers.tensors(optimizer.state[parameter]))
            elif parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                shape = (parameter.shape, parameter.dtype)
                if shape not in bytes_by_shape:
                    bytes_by_shape[shape] = _state_bytes_after_one_step(optimizer, group, parameter)
                total += bytes_by_shape[shape]
    return total


def _state_bytes_after_one_step(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> int:
    """Return the size of one parameter's state, by stepping a copy of the optimizer on a dummy of the same shape.

    That works for any class of optimizer. If the copy cannot be stepped, the answer is that of Adam's two moments.
    """
    try:
        with torch.inference_mode(False):
            dummy = nn.Parameter(torch.zeros_like(parameter))
            dummy.grad = torch.ones_like(parameter)
            return state_bytes_after_step(optimizer, group, [dummy])
    except Exception:  # It wraps another, or needs a closure, sparse gradients or more memory.
        return 2 * parameter.nbytes


def _savings_by_remedy(breakdown: MemoryBreakdown, module: nn.Module) -> dict[str, float]:
    """Return about how many bytes each remedy would save. A remedy that would cost memory has a negative number."""
    parameters = trained(module.parameters())
    adam_8_bit_bytes = 2 * sum(parameter.numel() for parameter in parameters)
    adafactor_bytes = sum(_adafactor_state_bytes(parameter) for parameter in parameters)
    encoder_name, encoder_bytes = _find_feature_encoder(module)
    saved_per_frozen_byte = (breakdown.gradients + breakdown.optimizer) / max(1, total_bytes(parameters))
    return {
        "8-bit Adam (bitsandbytes.optim.AdamW8bit)": breakdown.optimizer - adam_8_bit_bytes,
        "Adafactor (torch.optim.Adafactor)": breakdown.optimizer - adafactor_bytes,
        f"freezing a feature encoder ({encoder_name})": encoder_bytes * saved_per_frozen_byte,
        "lower precision (mixed bf16, from 32 bits)": breakdown.activations / 2,
        "shorter inputs (half the length)": breakdown.activations / 2,
    }


def _adafactor_state_bytes(parameter: Tensor) -> int:
    """Return the size of Adafactor's state: a float32 for each row and column of a matrix, or each vector element."""
    if parameter.ndim < 2:
        return 4 * parameter.numel()
    rows = parameter.numel() // parameter.size(-1)
    columns = parameter.numel() // parameter.size(-2)
    return 4 * (rows + columns)


def _find_feature_encoder(module: nn.Module) -> tuple[str, int]:
    """Return the name and the trainable bytes of the layer that is named like a feature encoder, or else the first."""
    trainable_bytes = {}
    for name, layer in module.named_modules():
        trainable_bytes[name] = total_bytes(trained(layer.parameters()))
    whole_module_bytes = trainable_bytes[""]
    candidates = [name for name, size in trainable_bytes.items() if 0 < size < whole_module_bytes]
    if not candidates:
        return "none found", 0
    encoders = [name for name in candidates if name.endswith(_FEATURE_ENCODER_NAMES)]
    name = encoders[0] if encoders else candidates[0]
    return name, trainable_bytes[name]
