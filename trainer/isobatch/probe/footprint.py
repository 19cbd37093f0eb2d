"""What training holds on the device whatever the micro-batch, and what to do when that leaves no room."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isobatch.batches import tree
from isobatch.memory.base import total_bytes
from isobatch.step.runner import Runner
from isobatch.units import format_bytes

_FEATURE_ENCODERS = ("feature_extractor", "feature_encoder")


@dataclass(frozen=True)
class Footprint:
    """Bytes by use. `activations` is all that the micro-batch adds at the peak, its input included."""

    limit: int
    parameters: int
    gradients: int
    optimizer: int
    activations: int = 0

    @property
    def fixed(self) -> int:
        return self.parameters + self.gradients + self.optimizer


def fixed_footprint(runner: Runner, training: bool) -> Footprint:
    parameters = runner.parameters()
    return Footprint(
        limit=runner.memory.capacity(),
        parameters=total_bytes([*parameters, *runner.module.buffers()]),
        gradients=total_bytes(p for p in parameters if p.requires_grad and training),
        optimizer=sum(_state_bytes(optimizer) for optimizer in runner.optimizers),
    )


def _state_bytes(optimizer: Optimizer) -> int:
    """The state that the optimizer will hold once every parameter has been stepped."""
    total = 0
    for group in optimizer.param_groups:
        by_shape: dict[tuple[Any, ...], int] = {}
        for parameter in group["params"]:
            if optimizer.state.get(parameter):
                total += total_bytes(tree.tensors(optimizer.state[parameter]))
            elif parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                shape = (parameter.shape, parameter.dtype)
                if shape not in by_shape:
                    by_shape[shape] = _state_after_a_step(optimizer, group, parameter)
                total += by_shape[shape]
    return total


def _state_after_a_step(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> int:
    """Step a twin of the optimizer on one stand-in parameter, which works for optimizers that we have never seen."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: OrderedDict() if "hooks" in name else value for name, value in vars(optimizer).items()})
    try:
        if any(isinstance(value, Optimizer) for value in vars(twin).values()):
            raise TypeError("a wrapper would step the real optimizer inside it")
        with torch.inference_mode(False):
            stand_in = nn.Parameter(torch.zeros_like(parameter))
            stand_in.grad = torch.ones_like(parameter)
            twin.state, twin.param_groups = defaultdict(dict), [{**group, "params": [stand_in]}]
            type(twin).step(twin)
    except Exception:  # it needs a closure, sparse gradients or more room: assume Adam's two moments
        return 2 * parameter.nbytes
    return total_bytes(tree.tensors(list(twin.state.values())))


def explain(footprint: Footprint, module: nn.Module, measured: bool, recomputed: bool) -> str:
    """The table and the remedies for a module of which one example does not fit."""
    at_least = "" if measured else "over "
    table = {
        "parameters": format_bytes(footprint.parameters),
        "gradients": format_bytes(footprint.gradients),
        "optimizer state": format_bytes(footprint.optimizer),
        "activations": at_least + format_bytes(footprint.activations),
        "total": at_least + format_bytes(footprint.fixed + footprint.activations),
        "limit": format_bytes(footprint.limit),
    }
    how = ", even with activation checkpointing" if recomputed else ""
    return "\n".join(
        [
            f"One example does not fit in memory{how if footprint.gradients else ', even without gradients'}.",
            *(f"  {name:<16}{size:>16}" for name, size in table.items()),
            "Use a device with more memory, or one of these. They change the result, so none is applied for you.",
            *(f"  {name:<52} saves about {format_bytes(saved)}" for name, saved in _remedies(footprint, module)),
        ]
    )


def _remedies(footprint: Footprint, module: nn.Module) -> list[tuple[str, float]]:
    trained = [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
    factored = sum(
        4 * (p.numel() if p.ndim < 2 else p.numel() // p.size(-1) + p.numel() // p.size(-2)) for p in trained
    )
    name, size = _first_stage(module)
    per_trained_byte = (footprint.gradients + footprint.optimizer) / max(1, total_bytes(trained))
    remedies: list[tuple[str, float]] = [
        ("8-bit Adam (bitsandbytes.optim.AdamW8bit)", footprint.optimizer - 2 * sum(p.numel() for p in trained)),
        ("Adafactor (torch.optim.Adafactor)", footprint.optimizer - factored),
        (f"freezing a feature encoder ({name})", size * per_trained_byte),
        ("lower precision (bf16-mixed, from 32 bits)", footprint.activations / 2),
        ("shorter inputs (half the length)", footprint.activations / 2),
    ]
    return [(remedy, max(0, saved)) for remedy, saved in remedies]


def _first_stage(module: nn.Module) -> tuple[str, int]:
    """The trainable part that looks most like a feature encoder, and its bytes."""
    sizes = {
        name: total_bytes(p for p in part.parameters() if p.requires_grad) for name, part in module.named_modules()
    }
    parts = [name for name, size in sizes.items() if 0 < size < sizes[""]]
    name = next((name for name in parts if name.endswith(_FEATURE_ENCODERS)), parts[0] if parts else None)
    return ("none found", 0) if name is None else (name, sizes[name])
