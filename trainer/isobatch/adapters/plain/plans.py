"""Describes a loop's batch plan for its trial, with the fields that a trainer gives."""

from dataclasses import replace
from typing import Any

import torch

from isobatch.calls.splitter import CallSplitter
from isobatch.plan import BatchPlan


def describe_plan(
    plan: BatchPlan, splitter: CallSplitter, device: torch.device, world_size: int
) -> tuple[str, dict[str, Any]]:
    """Return one rank's plan as a line of text and as fields. The text counts the rows of all ranks."""
    text = str(replace(plan, notional=plan.notional * world_size, world_size=world_size))
    is_cut = plan.accumulation_steps > 1
    has_own_draws = splitter.has_cut_fused_draws or (is_cut and splitter.options.randomness == "native")
    return text, {
        "micro_batch": plan.micro_batch,
        "accumulation_steps": plan.accumulation_steps,
        "max_micro_batch": plan.max_micro_batch,
        "world_size": world_size,
        "mode": plan.mode,
        "split_invariant": None if has_own_draws else True,
        "memory_limit": splitter.options.memory_limit,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
    }
