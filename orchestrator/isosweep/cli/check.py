"""Holds `sweep check` and `schema`, which help to write a sweep file."""

from typing import Annotated

from typer import Option

from isosweep.cli import output
from isosweep.cli.options import AsJson, Overrides, Program, Recipe, SweepFile


def check(
    file: SweepFile,
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    samples: Annotated[int, Option(min=0, max=100_000, help="How many sampled trials to show.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Validate a sweep file, and show what it would try."""
    from isosweep.code.checks import code_warnings
    from isosweep.code.shipment import make_shipment
    from isosweep.state_dir import find_state_dir
    from isosweep.sweepfile.budget import share_trials
    from isosweep.sweepfile.loader import load

    loaded = load(file, overrides or [], program=program, recipe=recipe)
    sweep = loaded.sweep
    warnings = [*loaded.warnings, *code_warnings(sweep)]
    if sweep.method == "grid" and sweep.grid is not None:
        samples = min(samples, sweep.grid.count, sweep.run_cap or samples)
    sampled_params = [sweep.sample(number) for number in range(samples)]
    shipment = make_shipment(sweep, None, find_state_dir().absolute())
    warnings += shipment.warnings if shipment else []
    if as_json:
        shipped = {"shipped": sorted(shipment.project.files), "left_out": shipment.project.reasons} if shipment else {}
        output.print_json({"warnings": warnings, "samples": sampled_params, **shipped})
        return

    for warning in warnings:
        output.print_warning(warning)
    goal = f"{sweep.metric.goal} {sweep.metric.name}" if sweep.metric else "run, with no metric,"
    output.print_line(f"{file} is valid: sweep {sweep.name} will {goal} by {sweep.method} search.")
    for line in shipment.project.describe() if shipment else ():
        output.print_line(line)
    if sweep.ladder and sweep.trial_limit:
        quotas = share_trials(sweep.ladder, sweep.trial_limit)
        rungs = ", ".join(f"{quota} at {rung:g}" for quota, rung in zip(quotas, sweep.ladder, strict=True))
        output.print_line(f"Its trials by budget: {rungs}.")
    if sampled_params:
        names = list(sweep.parameters)
        rows = [[params.get(name) for name in names] for params in sampled_params]
        output.print_table(names, rows)


def schema() -> None:
    """Print the JSON Schema of a sweep file, for an editor."""
    from isosweep.sweepfile import json_schema

    print(json_schema.as_text(json_schema.make_schema()))
