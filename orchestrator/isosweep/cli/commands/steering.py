"""The flags of the commands that change a sweep."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from isosweep.cli.commands.options import LAST_TRIAL, Database, Name, OfSweep, duration, positive

app = typer.Typer()


def _steer(action: Any, database: str | None, **fields: Any) -> None:
    from isosweep.cli import steering
    from isosweep.protocol.operator_api import ActionRequest

    steering.run(action, ActionRequest(**fields), database)


@app.command()
def pause(sweep: Name = None, database: Database = None) -> None:
    """Start no more trials until `resume`. Running ones finish."""
    _steer("pause", database, sweep=sweep)


@app.command()
def resume(sweep: Name = None, database: Database = None) -> None:
    """Let a paused, stopped, cancelled or failed sweep go on."""
    _steer("resume", database, sweep=sweep)


@app.command()
def stop(sweep: Name = None, database: Database = None) -> None:
    """End a sweep once the trials that have started have finished."""
    _steer("stop", database, sweep=sweep)


@app.command()
def cancel(
    sweep: Name = None,
    trial: Annotated[list[int] | None, Option(min=0, max=LAST_TRIAL, help="Only this trial. May be repeated.")] = None,
    database: Database = None,
) -> None:
    """End a sweep and its running trials at once."""
    _steer("cancel", database, sweep=sweep, trials=trial or [])


@app.command()
def retry(
    trials: Annotated[
        list[int] | None, Argument(metavar="[TRIAL]...", min=0, max=LAST_TRIAL, help="Default: all that failed.")
    ] = None,
    sweep: OfSweep = None,
    database: Database = None,
) -> None:
    """Run a failed or cancelled trial's parameters again, as a new trial linked to it."""
    _steer("retry", database, sweep=sweep, trials=trials or [])


@app.command()
def extend(
    sweep: Name = None,
    run_cap: Annotated[int | None, Option(min=1, max=LAST_TRIAL, help="The new total of trials.")] = None,
    wall_time: Annotated[float | None, Option(parser=duration, metavar="TIME", help="The new total: 36h, say.")] = None,
    device_hours: Annotated[float | None, Option(callback=positive, help="The new total.")] = None,
    database: Database = None,
) -> None:
    """Raise a sweep's limits, and go on from its history."""
    _steer("extend", database, sweep=sweep, run_cap=run_cap, wall_time=wall_time, device_hours=device_hours)


@app.command()
def enqueue(
    sweep: Name = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Others are sampled.")] = None,
    database: Database = None,
) -> None:
    """Try these parameters next."""
    from isosweep.sweepfile.loader import parse_setting

    _steer("enqueue", database, sweep=sweep, params=dict(map(parse_setting, settings or [])))
