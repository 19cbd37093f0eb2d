"""Describes how a call was run as a `BatchPlan`, and says which of two plans takes more care."""

import math

from isobatch.calls.fitting import CallFitter
from isobatch.calls.runner import CallRunner, Pass
from isobatch.plan import BatchPlan

_MODES_BY_COST = ("whole", "layers", "offload")


def plan_of(runner: CallRunner, fitter: CallFitter, result: Pass) -> BatchPlan:
    """Return the plan of the pass that counts."""
    rows = runner.call.rows(runner.state)
    part_rows = fitter.part_rows if result.cut_layers else rows
    is_offloaded = result.has_offloaded or runner.options.split == "offload"
    mode = "offload" if is_offloaded else "layers" if result.cut_layers else "whole"
    steps = math.ceil(rows / part_rows)
    return BatchPlan(rows, math.ceil(rows / steps), steps, 1, part_rows, mode=mode)


def cost_of(plan: BatchPlan) -> tuple[int, int]:
    """Return a key by which a plan that takes more care sorts later."""
    return _MODES_BY_COST.index(plan.mode), plan.accumulation_steps
