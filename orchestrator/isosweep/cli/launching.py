"""`sweep launch` and `sweep serve`."""

import shlex
import threading
import time
from contextlib import ExitStack

from isosweep import remote_checkpoints, source_code
from isosweep.cli import background, output
from isosweep.cli.following import follow
from isosweep.cli.results import show_status
from isosweep.client.operator_client import OperatorClient
from isosweep.controller import actions
from isosweep.controller.server import Listen, Server
from isosweep.errors import InputError, SweepError
from isosweep.protocol.operator_api import Accepted, Submission
from isosweep.settings import Address, Settings
from isosweep.storage.database import Database, DatabaseInUse
from isosweep.sweepfile.schema import Sweep

_START_SECONDS = 40
"""How long another process may take to bring its controller up, which includes asking W&B for a sweep."""


def launch(sweep: Sweep, new: bool, agents: int, listen: Listen, database: str | None, detach: bool) -> None:
    home, submission, server = Settings.load(), Submission(sweep=sweep, new=new, code=source_code.digests(sweep)), None
    client = OperatorClient(home)
    for doubt in source_code.code_warnings(sweep):
        output.note(f"warning: {doubt}")
    if agents or not client.is_named:
        home.require_writable()
    _try_checkpoint_url(sweep, has_local_agents=agents > 0)
    with ExitStack() as stack:
        if not _is_running(client, listen, database):
            try:
                if detach:
                    _start_detached(home, client, listen, database)
                else:
                    server = stack.enter_context(Server(home, listen, Database(database or home.default_database)))
            except DatabaseInUse:
                if not _comes_up(client, listen, database):  # another launch may have won the race by a moment
                    raise
        # Our own controller gets the sweep before it opens, so that no agent finds it without work and leaves.
        accepted = actions.submit(server.controller, submission) if server else client.submit(submission)
        if server:
            stack.enter_context(server.serving())
        _announce(home, accepted, None if client.is_named else _address(server, client), agents)
        if detach:
            background.start_agents(home, accepted.name, agents, tied=False)
            output.say(f"It runs in the background. See it with: sweep status {shlex.quote(accepted.name)}")
            return
        try:
            with background.local_agents(home, accepted.name, agents):
                status = follow(client, accepted, sweep)
        except KeyboardInterrupt:
            goes_on = (
                "Run the same command to continue the sweep." if server else "The sweep goes on in its controller."
            )
            output.note(f"Interrupted. {goes_on}")
            raise
        if server and not server.controller.is_done:
            output.say("This sweep has ended. Its controller stays up for the others that were submitted to it.")
        show_status(status)
        if server:
            server.wait_until_done()
    if status.state == "failed":
        raise SweepError(status.error)


def serve(listen: Listen, database: str | None, until_done: bool) -> None:
    home = Settings.load()
    with Server(home, listen, Database(database or home.default_database)) as server:
        if not until_done:
            server.controller.resume_all()
        with server.serving():
            output.say(f"The controller is listening on {server.address.url}. Submit with: sweep launch FILE")
            if until_done:  # its output is a log file, which is no place for a token
                server.wait_until_done()
                return
            # A service's output goes to a log, so there the token's file is named instead.
            kept = "$SWEEP_AGENT_TOKEN" if home.agent_token else f"$(cat {shlex.quote(str(home.home / 'agent.token'))})"
            _explain_attaching(server.address, home.stored_token("agent") if output.console.is_terminal else kept)
            try:
                threading.Event().wait()
            except KeyboardInterrupt:
                output.say("Stopped. Its sweeps go on when it is started again.")


def _try_checkpoint_url(sweep: Sweep, has_local_agents: bool) -> None:
    """With no agent here, this machine need not reach the URL, since each agent tries it too."""
    if (url := sweep.training.checkpoint_url) is None:
        return
    try:
        remote_checkpoints.check_url(url)
    except remote_checkpoints.StoreError as error:
        if has_local_agents or isinstance(error, remote_checkpoints.NoBucket):
            raise InputError(str(error)) from None
        output.note(f"warning: {error} Agents that cannot use it take no trial.")


def _is_running(client: OperatorClient, listen: Listen, database: str | None) -> bool:
    """Whether there is a controller to submit to. Flags that it cannot honour are refused, not ignored."""
    flags = [*listen.flags, *([f"--db={Database(database)}"] if database else [])]
    if client.is_named:
        if flags:
            raise InputError(f"{flags[0]} is for a new controller, but SWEEP_URL names one. Drop either.")
        return True
    if not client.has_local_controller() or (address := client.local_address()) is None:
        return False
    in_use = str(Database(address.database))
    other_database = database is not None and str(Database(database)) != in_use
    other_port = listen.port and not address.url.endswith(f":{listen.port}")
    not_open = listen.host not in (None, "127.0.0.1", "localhost") and address.public_url is None
    if other_database or other_port or not_open or (listen.certificate and not address.certificate):
        raise InputError(
            f"A controller is already running at {address.url} on {in_use}, which does not match "
            f"{' '.join(flags)}. Drop the flag to submit to it, or set another SWEEP_HOME for a second one."
        )
    return True


def _start_detached(home: Settings, client: OperatorClient, listen: Listen, database: str | None) -> None:
    log = home.folder("logs") / "controller.log"
    hidden = {"SWEEP_DB": database or home.default_database}  # every user can read a command line
    process = background.spawn(["serve", "--until-done", *listen.flags], log, **hidden)
    while not _is_running(client, listen, database):
        if process.poll() is not None:
            kind = InputError if process.returncode == InputError.exit_status else SweepError
            raise kind(f"The controller did not start. {background.last_line(log).removeprefix('error: ')}")
        time.sleep(0.1)


def _comes_up(client: OperatorClient, listen: Listen, database: str | None) -> bool:
    deadline = time.monotonic() + (_START_SECONDS if database is None else 3)
    while not _is_running(client, listen, database):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _address(server: Server | None, client: OperatorClient) -> Address | None:
    return server.address if server else client.local_address()


def _announce(home: Settings, accepted: Accepted, address: Address | None, agents: int) -> None:
    for line in accepted.notes:
        output.say(line)
    if address is None:
        output.say(
            f"Attach a machine with the controller's agent token:\n  SWEEP_TOKEN=... sweep agent --url {home.url}"
        )
    else:
        _explain_attaching(address, home.stored_token("agent"))
    output.say(f"Starting {agents} agent(s) here." if agents else "Trials start once an agent is attached.")


def _explain_attaching(address: Address, token: str) -> None:
    if address.public_url is None:
        output.say(f"Attach an agent from another terminal:\n  sweep agent --url {address.url}")
        output.say("For other machines to attach, start with --host 0.0.0.0.")
    else:
        command = f"SWEEP_TOKEN={token} sweep agent --url {shlex.quote(address.public_url)}"
        output.say(f"Attach another machine:\n  {command}")
        if address.certificate is not None:
            output.say("If that machine does not trust the certificate, copy it there and name it in SWEEP_CA.")
        else:
            output.note("warning: this port is not encrypted. Unless you trust the network, use --tls-cert.")
