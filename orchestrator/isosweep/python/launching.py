"""Defines `isosweep.launch`, which does what `sweep launch` does."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from isosweep.cli import output
from isosweep.cli.launch import MAX_AGENTS, print_launched
from isosweep.controller.server import Listen
from isosweep.environment import variables_set
from isosweep.errors import InputError
from isosweep.operations.background import local_agents, start_agents
from isosweep.operations.launch import LaunchedSweep, LaunchOptions, launch_sweep
from isosweep.python import display
from isosweep.python.sweep import Sweep
from isosweep.python.sweep_input import SweepInput, read_sweep
from isosweep.settings import Settings


def launch(
    file_or_dict: SweepInput,
    agents: int = 0,
    port: int | None = None,
    function: Callable[..., Any] | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    program: str | None = None,
    recipe: str | None = None,
    name: str | None = None,
    project: str | None = None,
    entity: str | None = None,
    run_cap: int | None = None,
    ship_code: bool | None = None,
    new: bool = False,
    from_sweep: str | None = None,
    host: str | None = None,
    tls_cert: str | Path | None = None,
    tls_key: str | Path | None = None,
    db: str | Path | None = None,
    detach: bool | None = None,
) -> Sweep:
    """Start a sweep, or continue an interrupted one, and return it.

    The options are the flags of `sweep launch`. `set` is a dict such as `{"lr": 1e-3}`, and `from_sweep` is `--from`.

    Args:
        file_or_dict: A sweep file's path, or a dict with the same keys.
        agents: How many agents to start on this machine.
        port: Where a new controller listens. 0 picks a free port.
        function: What trials run, in place of a program or recipe. It is pickled, so it may be defined in a notebook.
            A training function takes nothing or the trial's config, and logs the metric or returns it. If the sweep has
            a `training.budget`, it is a recipe instead, which takes the config and returns a module and its data.
        detach: Whether to return at once, and leave the sweep running even after this process has ended. By default
            that happens only with no `agents`. Otherwise this shows progress and returns when the sweep has ended, and
            an interrupt makes the trials save and stop.

    Raises `InputError` for a mistake in the sweep or the options, and `SweepError` if the sweep fails.
    """
    _require_in_range("agents", agents, MAX_AGENTS)
    _require_in_range("port", port or 0, 65535)
    overrides = {"program": program, "recipe": recipe, "name": name, "run_cap": run_cap, "ship_code": ship_code}
    loaded = read_sweep(file_or_dict, function, set or {}, overrides | {"project": project, "entity": entity})
    for warning in loaded.warnings:
        output.print_warning(warning)

    settings = Settings.load()
    options = LaunchOptions(
        Listen(host, port, Path(tls_cert) if tls_cert else None, Path(tls_key) if tls_key else None),
        None if db is None else str(db),
        new=new,
        detach=agents == 0 if detach is None else detach,
        has_local_agents=agents > 0,
        from_sweep=from_sweep,
        function=function,
    )
    with (
        variables_set(WANDB_PROJECT=project, WANDB_ENTITY=entity),  # These come before the file's keys.
        launch_sweep(settings, loaded.sweep, options, output.print_warning, display.print_line) as launched,
    ):
        print_launched(settings, launched, agents, display.print_line)
        sweep_name = launched.accepted.name
        if options.detach:
            started = start_agents(settings, sweep_name, agents, detach=True)
            return Sweep(sweep_name, options.database, started, launched.accepted.cursor)
        return _run_to_the_end(settings, launched, options, agents)


def _run_to_the_end(settings: Settings, launched: LaunchedSweep, options: LaunchOptions, agents: int) -> Sweep:
    """Run the local agents until the sweep ends. A controller in this process stays up for its other sweeps too."""
    with local_agents(settings, launched.accepted.name, agents) as started:
        sweep = Sweep(launched.accepted.name, options.database, started, launched.accepted.cursor).wait()
    if launched.server is not None:
        launched.server.wait_until_done()
    return sweep


def _require_in_range(name: str, value: object, highest: int) -> None:
    if not isinstance(value, int) or not 0 <= value <= highest:
        hint = " Pass a function as function=..." if callable(value) else ""
        raise InputError(f"{name} must be a whole number from 0 to {highest}, not {value!r}.{hint}")
