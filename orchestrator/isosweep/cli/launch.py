"""Holds `sweep launch` and `serve`, which start a sweep and a controller."""

import os
import shlex
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from isosweep.cli import output
from isosweep.cli.options import DatabaseUrl, Overrides, Program, Recipe, SweepFile, read_sweep
from isosweep.errors import SweepError

if TYPE_CHECKING:
    from isosweep.operations.launch import LaunchedSweep
    from isosweep.protocol.records import SweepStatus
    from isosweep.settings import Address, Settings
    from isosweep.sweepfile.schema import Sweep

MAX_AGENTS = 256

_Host = Annotated[str | None, Option(help="Where to listen. 0.0.0.0 lets other machines attach. Default: loopback.")]
_Port = Annotated[int | None, Option(min=0, max=65535, help="0 picks a free port. Default: 7711 if it is free.")]
_Certificate = Annotated[Path | None, Option("--tls-cert", metavar="FILE", help="Serve HTTPS, with this PEM file.")]
_Key = Annotated[Path | None, Option("--tls-key", metavar="FILE", help="The certificate's key, if it is not in there.")]


def launch(
    file: SweepFile,
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    name: Annotated[str | None, Option(help="Instead of the file's name.")] = None,
    project: Annotated[str | None, Option(help="In W&B, instead of WANDB_PROJECT and the file's.")] = None,
    entity: Annotated[str | None, Option(help="In W&B, instead of WANDB_ENTITY and the file's.")] = None,
    new: Annotated[bool, Option("--new", help="Start afresh, even if an interrupted sweep could go on.")] = False,
    from_sweep: Annotated[
        str | None, Option("--from", metavar="NAME", help="Start with that earlier sweep's curves and checkpoints.")
    ] = None,
    run_cap: Annotated[int | None, Option(help="Instead of the file's run_cap.")] = None,
    agents: Annotated[int, Option(min=0, max=MAX_AGENTS, help="Also start this many agents here.")] = 0,
    host: _Host = None,
    port: _Port = None,
    certificate: _Certificate = None,
    key: _Key = None,
    database: DatabaseUrl = None,
    detach: Annotated[bool, Option("--detach", help="Return at once, and leave the sweep running.")] = False,
    ship_code: Annotated[
        bool, Option("--ship-code", help="Store this project, and have agents run that copy.")
    ] = False,
) -> None:
    """Start a sweep, or continue an interrupted one, and follow it to its best trial."""
    from isosweep.controller.server import Listen
    from isosweep.operations.background import start_agents
    from isosweep.operations.launch import LaunchOptions, launch_sweep
    from isosweep.settings import Settings

    # W&B's variables come before the file's keys, so these two flags replace both.
    if project:
        os.environ["WANDB_PROJECT"] = project
    if entity:
        os.environ["WANDB_ENTITY"] = entity
    sweep = read_sweep(
        file,
        overrides,
        is_search=True,
        program=program,
        recipe=recipe,
        name=name,
        run_cap=run_cap,
        project=project or None,
        entity=entity or None,
        ship_code=ship_code or None,
    )
    settings = Settings.load()
    listen = Listen(host, port, certificate, key)
    options = LaunchOptions(
        listen, database, new=new, detach=detach, has_local_agents=agents > 0, from_sweep=from_sweep
    )

    with launch_sweep(settings, sweep, options, output.print_warning, output.print_line) as launched:
        print_launched(settings, launched, agents, output.print_line)
        if detach:
            sweep_name = launched.accepted.name
            start_agents(settings, sweep_name, agents, detach=True)
            output.print_line(f"It runs in the background. See it with: sweep status {shlex.quote(sweep_name)}")
            return
        status = _run_to_the_end(settings, launched, sweep, agents)
    if status.needs_user:
        raise SweepError(status.error)


def serve(
    host: _Host = None,
    port: _Port = None,
    certificate: _Certificate = None,
    key: _Key = None,
    database: DatabaseUrl = None,
    until_done: Annotated[bool, Option("--until-done", hidden=True)] = False,  # Passed by `launch --detach`.
) -> None:
    """Run a lasting controller, to which `sweep launch` submits."""
    from isosweep.controller.server import Listen, Server
    from isosweep.settings import Settings
    from isosweep.storage.database import Database

    settings = Settings.load()
    listen = Listen(host, port, certificate, key)
    with Server(settings, listen, Database(database or settings.default_database)) as server:
        if not until_done:
            server.controller.resume_all()
        with server.serving():
            output.print_line(f"The controller is listening on {server.address.url}. Submit with: sweep launch FILE")
            if until_done:  # Its output is a log file, which is no place for a token.
                server.wait_until_done()
                return
            _print_how_to_attach(server.address, _printable_agent_token(settings), output.print_line)
            try:
                threading.Event().wait()
            except KeyboardInterrupt:
                output.print_line("Stopped. Its sweeps go on when it is started again.")


def _run_to_the_end(settings: "Settings", launched: "LaunchedSweep", sweep: "Sweep", agents: int) -> "SweepStatus":
    """Run the local agents and show progress until the sweep ends, then print and return its status.

    A controller in this process is kept up until its other sweeps have ended too.
    """
    from isosweep.cli.progress import follow_sweep
    from isosweep.operations.background import interrupted_if_all_fail, local_agents

    server = launched.server
    try:
        with local_agents(settings, launched.accepted.name, agents) as started, interrupted_if_all_fail(started):
            status = follow_sweep(launched.client, launched.accepted, sweep)
    except KeyboardInterrupt:
        if server:
            output.print_stderr("Interrupted. Run the same command to continue the sweep.")
        else:
            output.print_stderr("Interrupted. The sweep goes on in its controller.")
        raise
    if status.state == "paused":
        return status
    if server and not server.controller.is_done:
        output.print_line("This sweep has ended. Its controller stays up for the others that were submitted to it.")
    output.print_status(status)
    if server:
        server.wait_until_done()
    return status


def print_launched(
    settings: "Settings", launched: "LaunchedSweep", agents: int, print_line: Callable[[str], None]
) -> None:
    """Print what the controller said of the sweep, and how to attach agents to it."""
    for line in launched.accepted.notes:
        print_line(line)
    if launched.address is None:
        command = f"SWEEP_TOKEN=... sweep agent --url {settings.url}"
        print_line(f"Attach a machine with the controller's agent token:\n  {command}")
    else:
        _print_how_to_attach(launched.address, settings.stored_token("agent"), print_line)
    print_line(f"Starting {agents} agent(s) here." if agents else "Trials start once an agent is attached.")


def _print_how_to_attach(address: "Address", token: str, print_line: Callable[[str], None]) -> None:
    if address.public_url is None:
        print_line(f"Attach an agent from another terminal:\n  sweep agent --url {address.url}")
        print_line("For other machines to attach, start with --host 0.0.0.0.")
        return
    command = f"SWEEP_TOKEN={token} sweep agent --url {shlex.quote(address.public_url)}"
    print_line(f"Attach another machine:\n  {command}")
    if address.certificate is None:
        output.print_warning("this port is not encrypted. Unless you trust the network, use --tls-cert.")
    else:
        print_line("If that machine does not trust the certificate, copy it there and name it in SWEEP_CA.")


def _printable_agent_token(settings: "Settings") -> str:
    """Return the agent token on a terminal. A service's output goes to a log, so it gets shell code that reads it."""
    if output.console().is_terminal:
        return settings.stored_token("agent")
    if settings.agent_token:
        return "$SWEEP_AGENT_TOKEN"
    token_file = settings.home / "agent.token"
    return f"$(cat {shlex.quote(str(token_file))})"
