"""Defines `isosweep.launch`, which does what `sweep launch` does."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from isobatch import UsageError
from isobatch.units import parse_bytes
from isosweep import program_python
from isosweep.controller.listen import Listen
from isosweep.environment import variables_set
from isosweep.errors import InputError
from isosweep.operations.launch import LaunchOptions
from isosweep.operations.run import run_sweep
from isosweep.python import display
from isosweep.python.sweep import Sweep
from isosweep.python.sweep_input import SweepInput, read_sweep


def launch(
    file_or_dict: SweepInput,
    agents: int = 0,
    port: int | None = None,
    function: Callable[..., Any] | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    memory_limit: int | str | Sequence[int | str] | None = None,
    python: str | Path | None = None,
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
    no_tls: bool = False,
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
        memory_limit: The memory for tensors on each device: one size for all `agents`, or a list with one for each.
        detach: Whether to return at once, and leave the sweep running even after this process has ended. By default
            that happens only with no `agents`. Otherwise this shows progress and returns when the sweep has ended, and
            an interrupt makes the trials save and stop.

    Raises `InputError` for a mistake in the sweep or the options, and `SweepError` if the sweep fails.
    """
    overrides = {"program": program, "recipe": recipe, "name": name, "run_cap": run_cap, "ship_code": ship_code}
    limits = [memory_limit] if isinstance(memory_limit, int | float | str) else memory_limit or ()
    options = LaunchOptions(
        Listen(host, port, Path(tls_cert) if tls_cert else None, Path(tls_key) if tls_key else None, no_tls),
        None if db is None else str(db),
        new=new,
        detach=agents == 0 if detach is None else detach,
        agents=agents,
        memory_limits=[_parse_size(limit) for limit in limits],
        project=project,
        entity=entity,
        from_sweep=from_sweep,
        function=function,
    )
    loaded = read_sweep(file_or_dict, function, set or {}, overrides | {"project": project, "entity": entity})
    for warning in loaded.warnings:
        display.print_warning(warning)
    if python is None and function is not None:
        python = sys.executable  # The function was written for this environment, whatever PATH leads to.
    with variables_set(**{program_python.VARIABLE: None if python is None else str(python)}):
        program_python.choose(None)
        return Sweep(run_sweep(loaded.sweep, options, display))


def _parse_size(size: float | str) -> int:
    try:
        return parse_bytes(size)
    except UsageError as error:
        raise InputError(f"memory_limit: {error}") from None
