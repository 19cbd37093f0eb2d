"""Holds `sweep pause`, `resume`, `stop`, `cancel`, `retry`, `repeat`, `extend` and `enqueue`, which change a sweep."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from isosweep.cli import output
from isosweep.cli.options import (
    MAX_TRIAL_NUMBER,
    DatabaseUrl,
    SweepName,
    SweepOfTrial,
    parse_duration,
    require_positive,
)

if TYPE_CHECKING:
    from isosweep.protocol.operator_api import Action


def pause(sweep: SweepName = None, database: DatabaseUrl = None) -> None:
    """Start no more trials of a sweep until `sweep resume`. Running trials finish."""
    _run_action("pause", database, sweep=sweep)


def resume(sweep: SweepName = None, database: DatabaseUrl = None) -> None:
    """Let a paused, stopped, cancelled or failed sweep go on."""
    _run_action("resume", database, sweep=sweep)


def stop(sweep: SweepName = None, database: DatabaseUrl = None) -> None:
    """End a sweep once the trials that have started have finished."""
    _run_action("stop", database, sweep=sweep)


def cancel(
    sweep: SweepName = None,
    trials: Annotated[
        list[int] | None, Option("--trial", min=0, max=MAX_TRIAL_NUMBER, help="Cancel this trial only. May repeat.")
    ] = None,
    database: DatabaseUrl = None,
) -> None:
    """End a sweep and its running trials at once."""
    _run_action("cancel", database, sweep=sweep, trials=trials or [])


def retry(
    trials: Annotated[
        list[int] | None,
        Argument(
            metavar="[TRIAL]...", min=0, max=MAX_TRIAL_NUMBER, help="The trials to retry. Default: all that failed."
        ),
    ] = None,
    sweep: SweepOfTrial = None,
    database: DatabaseUrl = None,
) -> None:
    """Run a failed or cancelled trial's parameters again. The new trial is linked to the old one."""
    _run_action("retry", database, sweep=sweep, trials=trials or [])


def repeat(
    sweep: SweepName = None,
    top: Annotated[int, Option(min=1, max=100, help="How many of the best trials to repeat.")] = 3,
    seeds: Annotated[int, Option(min=2, max=100, help="How many new seeds each of the best trials gets.")] = 5,
    database: DatabaseUrl = None,
) -> None:
    """Run the best trials with new seeds, and rank them by the mean."""
    _run_action("repeat", database, sweep=sweep, repeat={"top": top, "seeds": seeds})


def extend(
    sweep: SweepName = None,
    run_cap: Annotated[int | None, Option(min=1, max=MAX_TRIAL_NUMBER, help="The new limit on trials.")] = None,
    wall_time: Annotated[
        float | None, Option(parser=parse_duration, metavar="TIME", help="The new limit on wall time, such as 36h.")
    ] = None,
    device_hours: Annotated[float | None, Option(callback=require_positive, help="The new device-hour limit.")] = None,
    full_trials: Annotated[
        float | None, Option(min=1, callback=require_positive, help="The new data limit, in whole trials.")
    ] = None,
    database: DatabaseUrl = None,
) -> None:
    """Raise a sweep's limits, so that it runs more trials. It keeps those that it has."""
    limits = {"run_cap": run_cap, "wall_time": wall_time, "device_hours": device_hours, "full_trials": full_trials}
    _run_action("extend", database, sweep=sweep, **limits)


def enqueue(
    sweep: SweepName = None,
    overrides: Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="A parameter to pin.")] = None,
    database: DatabaseUrl = None,
) -> None:
    """Queue a trial with the parameters that --set gives. The other parameters are sampled."""
    from isosweep.sweepfile.loader import parse_setting

    params = dict(parse_setting(override) for override in overrides or [])
    _run_action("enqueue", database, sweep=sweep, params=params)


def _run_action(action: "Action", database: str | None, **fields: Any) -> None:
    """Apply an action, and print what came of it. `fields` are those of an `ActionRequest`."""
    from isosweep.operations.control import apply_action, delete_unused_checkpoints
    from isosweep.protocol.operator_api import ActionRequest
    from isosweep.protocol.records import OPEN_STATES

    applied = apply_action(action, ActionRequest(**fields), database)
    for line in applied.result.lines:
        output.print_line(line)
    delete_unused_checkpoints(applied)
    has_work_to_do = applied.result.status.state in OPEN_STATES and action != "pause"
    if has_work_to_do and not applied.has_controller:
        output.print_line(
            "No controller is running. To go on, run the sweep's `sweep launch` command again, or `sweep serve`."
        )
