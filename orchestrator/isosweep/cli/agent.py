"""Holds `sweep agent`, and the hidden `posted`, with which a cluster starts an agent."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from isosweep.cli import cluster, output
from isosweep.cli.options import MaxMicroBatch, MemoryLimit, Python, parse_duration
from isosweep.errors import InputError

if TYPE_CHECKING:
    from isosweep.agent.agent import AgentOptions, Leaving
    from isosweep.agent.context import Context
    from isosweep.agent.devices import DeviceLimits, DevicePool

_MAX_NAME_LENGTH = 200


def agent(
    sweep: Annotated[str | None, Argument(metavar="[SWEEP]", help="Run only this sweep's trials.")] = None,
    url: Annotated[str | None, Option(help="The controller's URL. Default: SWEEP_URL, or the local one.")] = None,
    name: Annotated[str | None, Option(help="The agent's name. Default: its host and process id.")] = None,
    devices: Annotated[str | None, Option(metavar="LIST", help="The GPUs to use, as 0,2 or cpu. Default: all.")] = None,
    devices_per_trial: Annotated[int | None, Option(min=1, help="How many devices each trial takes.")] = None,
    trials_per_device: Annotated[int, Option(min=1, max=64, help="How many trials share each device.")] = 1,
    cpus: Annotated[int | None, Option(min=1, help="How many cores an agent's trials use. Default: all.")] = None,
    memory_limit: MemoryLimit = None,
    max_micro_batch: MaxMicroBatch = None,
    python: Python = None,
    count: Annotated[int | None, Option(min=1, help="Exit after this many trials.")] = None,
    exit_when_done: Annotated[bool, Option("--exit-when-done", help="Exit when the sweeps have ended.")] = False,
    max_idle: Annotated[
        float | None,
        Option(parser=parse_duration, metavar="TIME", help="Exit after this long with no trial, such as 10m."),
    ] = None,
    ignore_code: Annotated[
        bool, Option("--ignore-code-mismatch", help="Take trials even if the code here differs from the launcher's.")
    ] = False,
    on: Annotated[str | None, Option(metavar="ray|slurm", help="Run the agents on a Ray or Slurm cluster.")] = None,
    workers: Annotated[int | None, Option(min=1, max=1000, help="How many cluster agents to run. Default: 1.")] = None,
    gpus: Annotated[
        int | None,
        Option(parser=cluster.parse_gpu_count, metavar="G", help="The GPUs of each cluster agent. Default: 1 if any."),
    ] = None,
    address: Annotated[str | None, Option(help="The Ray cluster's address. Default: RAY_ADDRESS.")] = None,
    partition: Annotated[str | None, Option(help="The Slurm partition to submit the agents to.")] = None,
    minutes: Annotated[
        int | None,
        Option(
            "--time",
            parser=cluster.parse_minutes,
            metavar="T",
            help="How long a Slurm job runs before it requeues itself, such as 4h or 04:00:00.",
        ),
    ] = None,
    sbatch: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Pass one more option to sbatch.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print Slurm's job script, and submit nothing.")] = False,
    # `launch --agents` passes these: the agent's index with the number of agents, and the launcher's process id.
    share: Annotated[tuple[int, int], Option(hidden=True)] = (0, 1),
    parent: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Run trials on this machine's GPUs or CPU, or on Ray or Slurm."""
    flag_values = {
        "--devices": devices,
        "--workers": workers,
        "--gpus": gpus,
        "--address": address,
        "--time": minutes,
        "--partition": partition,
        "--sbatch": sbatch or None,
        "--dry-run": dry_run or None,
    }
    cluster.check_flags(on, [flag for flag, value in flag_values.items() if value is not None])
    if name is not None and not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise InputError(f"--name must have 1 to {_MAX_NAME_LENGTH} characters.")

    from isosweep import program_python
    from isosweep.agent.agent import AgentOptions
    from isosweep.agent.devices import DeviceLimits

    limits = DeviceLimits(
        devices=devices,
        devices_per_trial=devices_per_trial,
        memory_limit=memory_limit,
        max_micro_batch=max_micro_batch,
        share=share,
        trials_per_device=trials_per_device,
        cpus=cpus,
    )
    if on != "ray":  # Ray's nodes may have a Python that this machine lacks.
        program_python.choose(python)
    options = AgentOptions(
        count=count,
        exit_when_done=exit_when_done or on is not None,
        ignore_code=ignore_code,
        max_idle=max_idle,
        python=python if on == "ray" else program_python.chosen(),
    )
    if on is None:
        wait_for_stop = partial(_wait_for_parent_to_exit, parent) if parent else None
        _run_agent(sweep, url, name, limits, options, wait_for_stop, restarts_itself=True)
        return

    from isosweep.clusters.remote_agent import ClusterRequest
    from isosweep.settings import Settings

    request = ClusterRequest(workers or 1, gpus, cpus, address, partition, minutes, tuple(sbatch or ()))
    settings = Settings.load()
    if dry_run:
        print(cluster.import_backend(on).script(request, settings.home))
        return
    config = cluster.make_agent_config(sweep, url, name, limits, options)
    if on == "slurm":  # Its scripts and logs go in the state folder.
        settings.require_writable()
    cluster.import_backend(on).run(config, request, settings.home, output.print_line)


def posted() -> None:
    """Run an agent on a cluster's node, with the settings that arrive on standard input."""
    from isosweep.clusters.remote_agent import EXIT_STATUS, RemoteAgentConfig

    # The first line of standard input is the agent's configuration, and the end of the input tells it to stop.
    control_pipe = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    config = RemoteAgentConfig.model_validate_json(control_pipe.readline())
    with config.adopted():
        exit_reason = _run_agent(
            config.sweep, config.url, config.name, config.limits, config.terms, control_pipe.read, restarts_itself=False
        )
    sys.exit(EXIT_STATUS[exit_reason])


def open_device_pool(limits: "DeviceLimits") -> "DevicePool":
    """Return the devices of this machine that `limits` allows, and print what is wrong with its set-up."""
    from isosweep import host
    from isosweep.agent.device_discovery import gpu_problems, list_devices
    from isosweep.agent.devices import DevicePool

    misspelt = host.misspelt_variables()
    for problem in misspelt:
        output.print_warning(problem)
    inventory = list_devices()
    has_chosen_gpus = limits.devices is not None or "CUDA_VISIBLE_DEVICES" in os.environ
    if misspelt and len(inventory.gpus) > 1 and not has_chosen_gpus:
        raise InputError("Not starting on every GPU, since that was probably not meant. Mend the variable's name.")
    pool = DevicePool(inventory, limits)
    skipped_gpus = gpu_problems(inventory) if limits.devices is None else []
    for problem in (*skipped_gpus, *inventory.problems):
        output.print_warning(problem)
    return pool


def _run_agent(
    sweep: str | None,
    url: str | None,
    name: str | None,
    limits: "DeviceLimits",
    options: "AgentOptions",
    wait_for_stop: Callable[[], object] | None,
    *,
    restarts_itself: bool,
) -> "Leaving":
    """Run an agent in this process, and return why it exited.

    `wait_for_stop` is called in a thread, and the agent stops when it returns. An agent also exits when isosweep has
    changed on disk. It then starts again if it `restarts_itself`; otherwise that is left to its cluster.
    """
    import socket

    from isosweep import program_python
    from isosweep.agent.agent import Agent
    from isosweep.agent.code_reload import PreloadedCode
    from isosweep.agent.context import Context, work_folder
    from isosweep.client.agent_client import AgentClient
    from isosweep.client.errors import Unreachable
    from isosweep.settings import Settings

    program_python.choose(options.python)
    settings = Settings.load()
    preloaded = PreloadedCode()
    settings.require_writable()
    client = AgentClient(settings, url)
    if client.is_named:  # A wrong URL, pin or token is reported before torch is loaded. An outage is waited for later.
        with suppress(Unreachable):
            client.ping()
    pool = open_device_pool(limits)
    preloaded.note_libraries()
    info = pool.describe(name or f"{socket.gethostname()}-{os.getpid()}", sweep)

    with work_folder(settings, info.id) as work_dir:
        context = Context(info, settings, work_dir, client, _print_if_possible, preloaded)
        _stop_on_signals(context)
        if wait_for_stop is not None:
            threading.Thread(target=_set_after, args=(wait_for_stop, context.stopping), daemon=True).start()
        scope = f", for sweep {sweep}" if sweep else ""
        output.print_line(f"Agent {info.name} is ready on {pool}{scope}.")
        if (python := program_python.find()) and not program_python.is_own(python):
            output.print_line(f"Scripts run in {python}.")
        running_agent = Agent(context, pool, options)
        exit_reason = running_agent.run()

    if exit_reason == "outdated" and restarts_itself:
        _restart(trials_left=None if options.count is None else options.count - running_agent.taken)
    return exit_reason


def _stop_on_signals(context: "Context") -> None:
    """Make SIGTERM, Ctrl-C and a closed terminal stop the agent. Ctrl-C while it stops skips the checkpoints."""

    def stop(number: int, frame: object) -> None:
        if number == signal.SIGINT and context.stopping.is_set():
            context.hurrying.set()
        context.stopping.set()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it is ignored, and stays so.
        signal.signal(signal.SIGHUP, stop)


def _restart(trials_left: int | None) -> None:
    """Replace this process with the same command, whose `--count` is now `trials_left`."""
    from isosweep.agent import processes

    processes.retire_fork_server()
    arguments = sys.orig_argv[1:]
    if trials_left is not None:
        end_of_flags = arguments.index("--") if "--" in arguments else len(arguments)
        arguments.insert(end_of_flags, f"--count={trials_left}")
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, *arguments])


def _wait_for_parent_to_exit(parent_pid: int) -> None:
    from isosweep.agent.context import CHECK_SECONDS

    while os.getppid() == parent_pid:
        time.sleep(CHECK_SECONDS)


def _set_after(wait: Callable[[], object], event: threading.Event) -> None:
    wait()
    event.set()


def _print_if_possible(line: str) -> None:
    """Print a line, or drop it. A full disk or a closed terminal must not end trials."""
    with suppress(OSError, SystemExit):
        output.print_line(line)
