"""Describes how an engine's training stands, for whatever reports it."""

from dataclasses import asdict
from typing import Any

import torch

from isobatch.engine.engine import Engine
from isobatch.engine.probe import ProbeResult
from isobatch.plan import BatchPlan


def audited_updates(engine: Engine, updates: int) -> int:
    """Return how many of the run's `updates`, from its start, were run whole or followed by an audit that passed."""
    return min((update for update, _ in engine.planner.unaudited_updates().values()), default=updates)


def is_split_invariant(engine: Engine) -> bool | None:
    """Return whether every update so far was the whole batch's, or None if that is not known."""
    if not engine.has_run_training:
        return None
    if engine.modes.exactness.training_dependence is not None:
        return False
    return True if engine.modes.exactness.is_training_checked else None


def describe_plan(engine: Engine) -> tuple[str, dict[str, Any]] | None:
    """Return the plan for training as a line of text and as `plan_fields`, or None before the first batch."""
    plan = engine.planner.plan
    if plan is None:
        return None
    runner = engine.runner
    probe = engine.planner.probe_result
    return str(plan), plan_fields(plan, probe, runner.device, is_split_invariant(engine), runner.options.memory_limit)


def plan_fields(
    plan: BatchPlan,
    probe: ProbeResult | None,
    device: torch.device,
    split_invariant: bool | None,
    memory_limit: int | None,
) -> dict[str, Any]:
    """Return a plan as plain values, with what the probe measured."""
    fields: dict[str, Any] = {
        "micro_batch": plan.micro_batch,
        "accumulation_steps": plan.accumulation_steps,
        "max_micro_batch": plan.max_micro_batch,
        "world_size": plan.world_size,
        "mode": plan.mode,
    }
    if probe is not None:
        fields["probe.passes"] = probe.passes
        fields["probe.activation_checkpointing"] = probe.recomputes
        for name, size in asdict(probe.memory).items():
            fields[f"probe.{name}"] = size
    fields["split_invariant"] = split_invariant
    fields["memory_limit"] = memory_limit
    fields["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return fields
