"""Submits a sweep to a controller, and starts that controller if none is running."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isosweep import program_python
from isosweep.checkpoints import remote
from isosweep.checkpoints.store import StoreError
from isosweep.client.operator_client import OperatorClient
from isosweep.code import comparison
from isosweep.code.checks import code_warnings
from isosweep.code.python_check import check_python
from isosweep.code.requirements import find_requirements
from isosweep.code.same_data import LocalData, MissingDataError
from isosweep.code.shipment import Shipment, make_shipment
from isosweep.controller import actions
from isosweep.controller.listen import Listen
from isosweep.controller.server import Server
from isosweep.errors import InputError, SweepError
from isosweep.operations.background import BackgroundCommand
from isosweep.protocol.operator_api import Accepted, ActionRequest, Submission
from isosweep.protocol.records import DataDigests, Imports
from isosweep.settings import Address, Settings
from isosweep.storage.code_store import CodeStore
from isosweep.storage.database import Database, DatabaseInUse
from isosweep.sweepfile.schema import Sweep

_START_SECONDS = 40
"""How long another launch may take to start its controller, which includes asking W&B for a sweep."""
_START_SECONDS_WITH_DB = 3
"""How long to wait for another launch's controller with `--db`, whose controller may have another state folder."""
_POLL_SECONDS = 0.1
_MAX_AGENTS = 256


@dataclass(frozen=True)
class LaunchOptions:
    """Says how to launch a sweep. The fields follow the flags of `sweep launch`."""

    listen: Listen
    """Where a new controller listens."""
    database: str | None = None
    """The database of a new controller. None is the state folder's default."""
    new: bool = False
    """Whether to start afresh, even if an interrupted sweep could go on."""
    detach: bool = False
    """Whether a new controller gets a process of its own, which outlives this one."""
    agents: int = 0
    """How many agents to start on this machine."""
    memory_limits: Sequence[int] = ()
    """The bytes that the local agents may use on a device: one number for all of them, or one for each."""
    project: str | None = None
    entity: str | None = None
    from_sweep: str | None = None
    """The name of an earlier sweep, whose curves and checkpoints a new one starts with."""
    function: Callable[..., Any] | None = None
    """The function that trials run, if the sweep is launched from Python with one."""

    def __post_init__(self) -> None:
        for name, value, highest in (("agents", self.agents, _MAX_AGENTS), ("port", self.listen.port or 0, 65535)):
            if not isinstance(value, int) or not 0 <= value <= highest:
                hint = " Pass a function as function=..." if callable(value) else ""
                raise InputError(f"{name} must be a whole number from 0 to {highest}, not {value!r}.{hint}")
        if self.memory_limits and (self.agents == 0 or len(self.memory_limits) not in (1, self.agents)):
            raise InputError(
                f"--memory-limit was given {len(self.memory_limits)} time(s), and --agents is {self.agents}. "
                "It applies to the agents that start here: give it once for all of them, or once for each."
            )

    @property
    def limit_of_each_agent(self) -> Sequence[int | None]:
        """The memory limit of each local agent, or None for one that has no limit."""
        limits: list[int | None] = [*self.memory_limits] or [None]
        return limits * self.agents if len(limits) == 1 else limits


@dataclass(frozen=True)
class LaunchedSweep:
    """Holds a sweep that a controller has accepted, and the ways to reach that controller."""

    accepted: Accepted
    client: OperatorClient
    server: Server | None
    """The controller, if it runs in this process."""
    address: Address | None
    """Where agents can attach. None if SWEEP_URL names the controller."""


@contextmanager
def launch_sweep(
    settings: Settings,
    sweep: Sweep,
    options: LaunchOptions,
    on_warning: Callable[[str], None],
    on_note: Callable[[str], None] = lambda line: None,
) -> Iterator[LaunchedSweep]:
    """Submit a sweep to the controller that SWEEP_URL names, to the one on this machine, or else to a new one.

    A new controller that is not detached runs in this process until the block ends. No agent is started:
    `run.run_sweep` does that. Raises `InputError` if the options contradict a running controller.
    """
    client = OperatorClient(settings)
    for warning in code_warnings(sweep):
        on_warning(warning)
    if options.agents or not client.is_named:
        settings.require_writable()
    _check_checkpoint_url(sweep, options.agents > 0, on_warning)

    shipment = _pack_code(settings, sweep, options, on_note)
    for warning in shipment.warnings if shipment else ():
        on_warning(warning)
    code = comparison.digests(sweep)
    submission = Submission(
        sweep=sweep,
        new=options.new,
        code=shipment.unshipped(code) if shipment else code,
        from_sweep=options.from_sweep,
        archive=shipment.digest if shipment else None,
        imports=_find_imports(sweep, options, shipment, on_warning),
        data=_read_data(settings, sweep, options, on_note),
    )

    with ExitStack() as stack:
        server = _ensure_controller(settings, client, options, stack)
        if server is None:
            if shipment is not None:
                client.upload_code(shipment.digest, shipment.content)
            accepted = client.submit(submission)
            address = None if client.is_named else client.local_address()
        else:
            if shipment is not None:
                CodeStore(settings.home).put(shipment.digest, shipment.content)
            # The controller gets the sweep before it answers anyone, so that no agent finds it without work and exits.
            accepted = actions.submit(server.controller, submission)
            stack.enter_context(server.serving())
            address = server.address
        if accepted.copies_to_make:
            _copy_checkpoints(accepted, client)
        yield LaunchedSweep(accepted, client, server, address)


def _pack_code(
    settings: Settings, sweep: Sweep, options: LaunchOptions, on_note: Callable[[str], None]
) -> Shipment | None:
    """Pack what the sweep ships, and list it."""
    shipment = make_shipment(sweep, options.function, settings.home, options.database)
    if shipment is None:
        return None
    if sweep.ship_code:
        for line in shipment.project.describe():
            on_note(line)
    return shipment


def _find_imports(
    sweep: Sweep, options: LaunchOptions, shipment: Shipment | None, on_warning: Callable[[str], None]
) -> Imports:
    """Return what the code imports, with this machine's versions. Raises `InputError` if local agents cannot run it."""
    imports = shipment.imports if shipment else find_requirements(sweep, sweep.modules).imports
    check = check_python(sweep, imports, shipment.manifest if shipment else None, loads_trainer=options.agents > 0)
    if options.agents and check.problem:
        raise InputError(f"The local agents would take no trial: {check.problem}")
    if options.agents and check.warning:
        on_warning(check.warning)
    # A tool's own packages are not the user's, and are no reference for the agents' packages.
    is_tools_own = program_python.is_installed_as_tool() and program_python.is_own(program_python.find())
    if check.problem or (is_tools_own and not options.agents):
        return imports
    return imports.model_copy(update={"versions": check.packages or {}})


def _read_data(
    settings: Settings, sweep: Sweep, options: LaunchOptions, on_note: Callable[[str], None]
) -> DataDigests | None:
    """Return the digests of the sweep's `same_data`. With no agent here, this machine need not have that."""
    if not sweep.same_data:
        return None
    try:
        return LocalData(sweep.same_data, Path.cwd(), settings.home, on_note).summary("the launcher")
    except MissingDataError as error:
        if options.agents:
            raise InputError(f"{error} Check the path, or start the agents where the data is.") from None
        on_note(f"{error} The other agents' data will be compared with the first one's.")
        return None


def _copy_checkpoints(accepted: Accepted, client: OperatorClient) -> None:
    """Copy the earlier sweep's checkpoints at its URL, and then let the new sweep start."""
    try:
        for copy in accepted.copies_to_make:
            remote.copy_checkpoints(copy.source, copy.target)
    except SweepError as error:
        client.apply_action("cancel", ActionRequest(sweep=accepted.name))
        raise SweepError(
            f"The earlier sweep's checkpoints were not copied, so this one was cancelled. {error}"
        ) from None
    except KeyboardInterrupt:  # Launching again then starts a new sweep, and copies them all.
        client.apply_action("cancel", ActionRequest(sweep=accepted.name))
        raise
    client.apply_action("resume", ActionRequest(sweep=accepted.name))


def _check_checkpoint_url(sweep: Sweep, has_local_agents: bool, on_warning: Callable[[str], None]) -> None:
    """Try the sweep's `checkpoint_url`. With no agent here, this machine need not reach it: each agent tries it too."""
    url = sweep.training.checkpoint_url
    if url is None:
        return
    try:
        remote.check_url(url)
    except StoreError as error:
        if has_local_agents or isinstance(error, remote.NoBucket):
            raise InputError(str(error)) from None
        on_warning(f"{error} Agents that cannot use it take no trial.")


def _ensure_controller(
    settings: Settings, client: OperatorClient, options: LaunchOptions, stack: ExitStack
) -> Server | None:
    """Start a controller unless one is running. Return it if it is in this process, where `stack` will close it."""
    if _has_controller(client, options):
        return None
    if options.detach:
        _start_detached_controller(settings, client, options)
        return None
    try:
        database = Database(options.database or settings.default_database)
        return stack.enter_context(Server(settings, options.listen, database))
    except DatabaseInUse:
        if _wait_for_controller(client, options):  # Another launch may have won the race by a moment.
            return None
        raise


def _has_controller(client: OperatorClient, options: LaunchOptions) -> bool:
    """Return whether there is a controller to submit to. Flags that it cannot honour are refused, not ignored."""
    flags = list(options.listen.flags)
    if options.database:
        flags.append(f"--db={Database(options.database)}")
    if client.is_named:
        if flags:
            raise InputError(f"{flags[0]} is for a new controller, but SWEEP_URL names one. Drop either.")
        return True

    address = client.local_address() if client.has_local_controller() else None
    if address is None:
        return False
    if _contradicts(options, address):
        raise InputError(
            f"A controller is already running at {address.url} on {Database(address.database)}, which does not match "
            f"{' '.join(flags)}. Drop the flag to submit to it, or set another SWEEP_HOME for a second one."
        )
    return True


def _contradicts(options: LaunchOptions, address: Address) -> bool:
    """Return whether the options ask for something that the controller at `address` does not offer."""
    listen = options.listen
    if options.database is not None and str(Database(options.database)) != str(Database(address.database)):
        return True
    if listen.port and not address.url.endswith(f":{listen.port}"):
        return True
    if listen.host not in (None, "127.0.0.1", "localhost") and address.public_url is None:
        return True
    is_encrypted = address.url.startswith("https://")
    if (listen.no_tls and is_encrypted) or (listen.speaks_tls and not is_encrypted):
        return True
    return listen.certificate is not None and address.certificate is None


def _start_detached_controller(settings: Settings, client: OperatorClient, options: LaunchOptions) -> None:
    """Start a controller that exits when its sweeps have ended, and wait until it answers."""
    log = settings.folder("logs") / "controller.log"
    # The database's URL may hold a password, and every user can read a command line.
    variables = {"SWEEP_DB": options.database or settings.default_database}
    command = BackgroundCommand(["serve", "--until-done", *options.listen.flags], log, variables)
    while not _has_controller(client, options):
        exit_status = command.process.poll()
        if exit_status is not None:
            error_class = InputError if exit_status == InputError.exit_status else SweepError
            raise error_class(f"The controller did not start. Its log ends with: {command.last_line()}")
        time.sleep(_POLL_SECONDS)


def _wait_for_controller(client: OperatorClient, options: LaunchOptions) -> bool:
    """Wait for the controller that another process is starting, and return whether it answered in time."""
    timeout = _START_SECONDS if options.database is None else _START_SECONDS_WITH_DB
    deadline = time.monotonic() + timeout
    while not _has_controller(client, options):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
