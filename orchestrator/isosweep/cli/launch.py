"""Holds `sweep launch` and `serve`, which start a sweep and a controller."""

import shlex
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from isosweep.cli import output
from isosweep.cli.options import DatabaseUrl, Overrides, Program, Python, Recipe, SweepFile, memory_option, read_sweep

if TYPE_CHECKING:
    from isosweep.settings import Settings

_Project = Annotated[str | None, Option(help="The W&B project. Overrides WANDB_PROJECT and the sweep file's.")]
_Host = Annotated[str | None, Option(help="The controller's address. 0.0.0.0 lets other machines attach, by TLS.")]
_Port = Annotated[int | None, Option(min=0, max=65535, help="The controller's port, or 0 for any. Default: 7711.")]
_Certificate = Annotated[
    Path | None, Option("--tls-cert", metavar="FILE", help="Serve HTTPS with this PEM file. Default: make one.")
]
_Key = Annotated[Path | None, Option("--tls-key", metavar="FILE", help="The TLS key, if --tls-cert does not hold it.")]
_NoTls = Annotated[bool, Option("--no-tls", help="Serve plain HTTP on any address, as behind a proxy that adds TLS.")]


def launch(
    file: SweepFile,
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    name: Annotated[str | None, Option(help="The sweep's name. Overrides the sweep file's.")] = None,
    project: _Project = None,
    entity: Annotated[str | None, Option(help="The W&B entity. Overrides WANDB_ENTITY and the sweep file's.")] = None,
    new: Annotated[bool, Option("--new", help="Start afresh, even if an interrupted sweep could go on.")] = False,
    from_sweep: Annotated[
        str | None, Option("--from", metavar="NAME", help="Start with this earlier sweep's curves and checkpoints.")
    ] = None,
    run_cap: Annotated[int | None, Option(help="The most trials to run. Overrides the sweep file's run_cap.")] = None,
    agents: Annotated[int, Option(min=0, help="Also start this many agents on this machine.")] = 0,
    memory_limits: Annotated[
        list[int] | None, memory_option(help="The local agents' memory, such as 2GiB. Give one, or one per agent.")
    ] = None,
    python: Python = None,
    host: _Host = None,
    port: _Port = None,
    certificate: _Certificate = None,
    key: _Key = None,
    no_tls: _NoTls = False,
    database: DatabaseUrl = None,
    detach: Annotated[bool, Option("--detach", help="Return at once, and leave the sweep running.")] = False,
    ship_code: Annotated[bool, Option("--ship-code", help="Send agents a copy of this project.")] = False,
) -> None:
    """Start a sweep, or continue an interrupted one. The command follows the sweep, and shows its best trial."""
    from isosweep import program_python
    from isosweep.cli import progress
    from isosweep.controller.listen import Listen
    from isosweep.operations.launch import LaunchOptions
    from isosweep.operations.run import run_sweep

    program_python.choose(python)
    keys = {"program": program, "recipe": recipe, "name": name, "project": project or None, "entity": entity or None}
    sweep = read_sweep(file, overrides, is_search=True, run_cap=run_cap, ship_code=ship_code or None, **keys)
    listen = Listen(host, port, certificate, key, no_tls)
    options = LaunchOptions(listen, database, new, detach, agents, memory_limits or (), project, entity, from_sweep)
    try:
        launched = run_sweep(sweep, options, progress)
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):
            output.print_stderr(note)
        raise
    if detach:
        output.print_line(f"It runs in the background. See it with: sweep status {shlex.quote(launched.name)}")


def serve(
    host: _Host = None,
    port: _Port = None,
    certificate: _Certificate = None,
    key: _Key = None,
    no_tls: _NoTls = False,
    database: DatabaseUrl = None,
    until_done: Annotated[bool, Option("--until-done", hidden=True)] = False,  # Passed by `launch --detach`.
) -> None:
    """Run a controller that stays up between sweeps. `sweep launch` submits sweeps to it."""
    from isosweep.cli import progress
    from isosweep.controller.listen import Listen
    from isosweep.controller.server import Server
    from isosweep.operations.run import print_how_to_attach
    from isosweep.protocol.pinning import add_pin
    from isosweep.settings import Settings
    from isosweep.storage.database import Database

    settings = Settings.load()
    listen = Listen(host, port, certificate, key, no_tls)
    with Server(settings, listen, Database(database or settings.default_database)) as server:
        if not until_done:
            server.controller.resume_all()
        with server.serving():
            url = add_pin(server.address.url, server.address.pin)
            output.print_line(f"The controller is listening on {url}. Submit with: sweep launch FILE")
            if until_done:  # Its output is a log file, which is no place for a token.
                server.wait_until_done()
                return
            print_how_to_attach(server.address, _printable_agent_token(settings), progress)
            try:
                threading.Event().wait()
            except KeyboardInterrupt:
                output.print_line("Stopped. Its sweeps go on when it is started again.")


def _printable_agent_token(settings: "Settings") -> str:
    """Return the agent token on a terminal. A service's output goes to a log, so it gets shell code that reads it."""
    if output.console().is_terminal:
        return settings.stored_token("agent")
    if settings.agent_token:
        return "$SWEEP_AGENT_TOKEN"
    token_file = settings.home / "agent.token"
    return f"$(cat {shlex.quote(str(token_file))})"
