"""The probe: measure a small worst-case batch, predict the largest that fits, and confirm it.

What training holds on the device whatever the micro-batch, and what to do when that leaves no room.
"""

import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isobatch.activation_checkpointing import can_recompute
from isobatch.batches import containers
from isobatch.batches.batch import Batch
from isobatch.errors import DoesNotFitError
from isobatch.memory import is_out_of_memory, total_bytes
from isobatch.plan import ROUNDING
from isobatch.step.runner import StepInput, StepRunner
from isobatch.step.snapshot import preserve_state
from isobatch.units import format_bytes

_FEATURE_ENCODERS = ("feature_extractor", "feature_encoder")
MAX_PASSES = 4


@dataclass(frozen=True)
class MemoryBreakdown:
    """Bytes by use. `activations` is all that the micro-batch adds at the peak, its input included."""

    limit: int
    parameters: int
    gradients: int
    optimizer: int
    activations: int = 0

    @property
    def fixed(self) -> int:
        return self.parameters + self.gradients + self.optimizer


def fixed_memory(runner: StepRunner, training: bool) -> MemoryBreakdown:
    parameters = runner.parameters()
    return MemoryBreakdown(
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
                total += total_bytes(containers.tensors(optimizer.state[parameter]))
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
    return total_bytes(containers.tensors(list(twin.state.values())))


def explain_memory(footprint: MemoryBreakdown, module: nn.Module, measured: bool, recomputed: bool) -> str:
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


def _remedies(footprint: MemoryBreakdown, module: nn.Module) -> list[tuple[str, float]]:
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


@dataclass(frozen=True)
class ProbeResult:
    """What the probe found. Sizes are in the notional batch's unit."""

    predicted: float
    """The largest micro-batch that fits, which may be more than any batch holds."""
    max_micro_batch: float
    """The same, but no more than the batch that was probed."""
    row_elements: float
    passes: int
    recomputes: bool
    memory: MemoryBreakdown


@dataclass(frozen=True)
class _Point:
    rows: int
    peak: int
    held: int


class Probe:
    """Passes over copies of the widest row of `worst`, with gradients and optimizer state in place."""

    def __init__(self, runner: StepRunner, work: StepInput, worst: Batch) -> None:
        self._runner, self._work, self._worst = runner, work, worst
        self._row = worst.widest_row()
        self._width = worst.sizes[self._row] or 1
        self._training = work.backward is not None
        self._points: list[_Point] = []
        self._passes = 0

    def run(self, most: float) -> ProbeResult:
        """Find what fits, never running a micro-batch larger than `most`. Turns on recomputation if a row needs it."""
        most_rows = max(1, int(most / self._width * (1 + ROUNDING)))
        with preserve_state(self._runner.module):
            self._footprint = fixed_memory(self._runner, self._training)
            too_many = self._first_pass(most_rows)
            rows = self._search(most_rows, too_many)
        predicted = max(self._width, math.floor(rows * self._width * 100) / 100) if self._worst.has_sizes else int(rows)
        activations = max(0, self._points[-1].peak - self._footprint.fixed)
        return ProbeResult(
            predicted=predicted,
            max_micro_batch=min(predicted, round(most, 6)),
            row_elements=self._worst.row_elements,
            passes=self._passes,
            recomputes=self._runner.recompute,
            memory=replace(self._footprint, activations=activations),
        )

    def refusal(self) -> DoesNotFitError:
        """Measure one row with the limit lifted, to say what takes the room."""
        memory = self._runner.memory
        with preserve_state(self._runner.module):
            self._footprint = fixed_memory(self._runner, self._training)
            limit, memory.limit = memory.limit, None
            try:
                measured = self._try(1)
            finally:
                memory.limit = limit
        needed = self._points[-1].peak if measured else self._footprint.limit
        footprint = replace(self._footprint, activations=max(0, needed - self._footprint.fixed))
        return DoesNotFitError(explain_memory(footprint, self._runner.module, measured, self._runner.recompute))

    def _first_pass(self, most_rows: int) -> float:
        """Get one measurement. Returns the fewest rows known not to fit."""
        if self._try(min(2, most_rows)):  # two, since BatchNorm refuses one
            return math.inf
        if most_rows > 1 and self._try(1):
            return 2
        if self._training and not self._runner.recompute and can_recompute(self._runner.module):
            self._runner.recompute = True
            if self._try(1):
                return math.inf
        raise self.refusal()

    def _search(self, most_rows: int, too_many: float) -> float:
        """How many rows fit, with a fraction that narrower rows can use."""
        last_pass = MAX_PASSES + (self._passes - 1 if self._runner.recompute else 0)
        while True:
            known, estimate = self._points[-1].rows, self._estimate()
            if estimate >= too_many:  # the line was wrong: memory grows faster than it seemed to
                estimate = max(known, min(too_many - 1, 0.85 * too_many))
            rows = min(int(estimate), most_rows)
            if len(self._points) == 1 and rows <= known and too_many == math.inf:
                rows = min(known + 1, most_rows)  # a single point gives only a cautious bound
            if rows <= known:
                return max(estimate, known) if known == most_rows else max(1, estimate)
            if self._passes >= last_pass:
                return known
            if not self._try(rows):
                too_many = rows

    def _estimate(self) -> float:
        """Extend the line through the last two measurements to the limit, less the headroom."""
        last = self._points[-1]
        before = self._points[-2] if len(self._points) > 1 else _Point(0, self._footprint.fixed, last.held)
        # In small batches the peak can be a weight gradient, which hides the slope; saved activations do not.
        per_row = max(last.peak - before.peak, last.held - before.held, 1) / (last.rows - before.rows)
        exact = last.rows + (self._footprint.limit - last.peak) / per_row
        # Among a handful of rows, giving up a whole one would be far more than the headroom.
        return max(exact * (1 - self._runner.memory.headroom), math.ceil(0.85 * math.floor(exact)))

    def _try(self, rows: int) -> bool:
        self._passes += 1
        try:
            self._points.append(self._measure(rows))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            return True
        finally:
            self._runner.clear_gradients()
        self._runner.memory.release()
        return False

    def _measure(self, rows: int) -> _Point:
        runner = self._runner
        work = self._work.only(self._worst.like(self._worst.take([self._row] * rows)))
        runner.metrics.begin(is_split=True)
        with runner.memory.watch(runner.parameters, measure=True):
            # From the second micro-batch on, gradients are there during forward; from the second update, so is state.
            for parameter in runner.parameters() if self._training else ():
                if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                    parameter.grad = torch.zeros_like(parameter)
            missing = max(0, self._footprint.optimizer - total_bytes(runner.optimizer_state()))
            ballast = torch.empty(missing, dtype=torch.uint8, device=runner.module.device)
        part = runner.run(work, work.rows, measure=True)
        del ballast
        return _Point(rows, runner.memory.peak(), part.held)
