"""Takes a sweep from its launch to its end, for both `sweep launch` and `isosweep.launch`."""

import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from isobatch.units import format_bytes
from isosweep.environment import variables_set
from isosweep.errors import SweepError
from isosweep.operations.background import agent_name, local_agents, start_agents
from isosweep.operations.follow import SweepFollower
from isosweep.operations.launch import LaunchedSweep, LaunchOptions, launch_sweep
from isosweep.protocol.operator_api import Feed
from isosweep.protocol.pinning import add_pin
from isosweep.settings import Address, Settings
from isosweep.sweepfile.schema import Sweep


class Display(Protocol):
    """Shows a launch to the user. The modules `cli.progress` and `python.display` each have these functions."""

    def print_line(self, line: str) -> None: ...
    def print_warning(self, warning: str) -> None: ...
    def open_progress(self, sweep: Sweep) -> AbstractContextManager[Callable[[Feed], None]]:
        """Give the function that shows the sweep's events and progress, and in the end its result."""


def run_sweep(sweep: Sweep, options: LaunchOptions, display: Display) -> SweepFollower:
    """Launch a sweep and its local agents, and unless it is detached, display it until it ends.

    A controller in this process stays up until its other sweeps have ended too. Raises `SweepError` if the sweep fails.
    """
    settings = Settings.load()
    with (
        variables_set(WANDB_PROJECT=options.project, WANDB_ENTITY=options.entity),  # These outrank the file's keys.
        launch_sweep(settings, sweep, options, display.print_warning, display.print_line) as launched,
    ):
        _announce(settings, launched, options, display)
        name, server, limits = launched.accepted.name, launched.server, options.limit_of_each_agent
        database = launched.address.database if launched.address else None
        follower = SweepFollower(name, database, launched.accepted.cursor, client=launched.client)
        if options.detach:
            follower.agents = start_agents(settings, name, limits, detach=True)
            return follower
        try:
            with local_agents(settings, name, limits) as agents, display.open_progress(sweep) as show:
                follower.agents = agents
                status = follower.follow(show, display.print_line)
        except KeyboardInterrupt as interrupt:
            advice = "Launch it in the same way to continue it." if server else "It goes on in its controller."
            interrupt.add_note(f"Interrupted before the end of sweep {name}. {advice}")
            raise
        if server and status.state != "paused":
            if not server.controller.is_done:
                display.print_line("This sweep has ended. Its controller stays up for the others that it was given.")
            server.wait_until_done()
    if status.needs_user:
        raise SweepError(status.error)
    return follower


def print_how_to_attach(address: Address, token: str, display: Display) -> None:
    """Print the command that attaches an agent to the controller at `address`."""
    if address.public_url is None:
        display.print_line(f"Attach an agent from another terminal:\n  sweep agent --url {address.url}")
        display.print_line("For other machines to attach, start with --host 0.0.0.0.")
        return
    url = add_pin(address.public_url, address.pin)
    display.print_line(f"Attach another machine:\n  SWEEP_TOKEN={token} sweep agent --url {shlex.quote(url)}")
    if address.certificate is not None:
        display.print_line("If that machine does not trust the certificate, copy it there and name it in SWEEP_CA.")
    elif address.pin is None:
        display.print_warning("this port is not encrypted. Give agents the URL of a proxy with TLS, or drop --no-tls.")


def _announce(settings: Settings, launched: LaunchedSweep, options: LaunchOptions, display: Display) -> None:
    """Print what the controller said of the sweep, how to attach agents to it, and which agents start here."""
    for line in launched.accepted.notes:
        display.print_line(line)
    if launched.address is None:
        command = f"SWEEP_TOKEN=... sweep agent --url {shlex.quote(str(settings.url))}"
        display.print_line(f"Attach a machine with the controller's agent token:\n  {command}")
    else:
        print_how_to_attach(launched.address, settings.stored_token("agent"), display)
    count = options.agents
    display.print_line(f"Starting {count} agent(s) here." if count else "Trials start once an agent is attached.")
    for index, limit in enumerate(options.limit_of_each_agent):
        if limit is not None:
            display.print_line(f"  {agent_name(index)} has a memory limit of {format_bytes(limit)}.")
