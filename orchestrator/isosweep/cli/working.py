"""`sweep agent`."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from isosweep import host
from isosweep.agent import devices, processes
from isosweep.agent.agent import Agent, AgentOptions, Leaving
from isosweep.agent.code_reload import PreloadedCode
from isosweep.agent.context import CHECK_SECONDS, Context, work_folder
from isosweep.agent.devices import DeviceLimits, DevicePool
from isosweep.cli import output
from isosweep.client.agent_client import AgentClient
from isosweep.errors import InputError
from isosweep.settings import Settings


def open_pool(limits: DeviceLimits) -> DevicePool:
    """This machine's devices, after saying what is wrong with its set-up."""
    misspelt = host.misspelt_variables()
    for problem in misspelt:
        output.note(f"warning: {problem}")
    survey = devices.list_devices()
    if misspelt and len(survey.gpus) > 1 and limits.devices is None and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise InputError("Not starting on every GPU, since that was probably not meant. Mend the variable's name.")
    pool = DevicePool(survey, limits)
    for problem in survey.problems:
        output.note(f"warning: {problem}")
    return pool


def run_agent(
    sweep: str | None,
    url: str | None,
    name: str | None,
    limits: DeviceLimits,
    terms: AgentOptions,
    leash: Callable[[], object] | None,
    is_posted: bool = False,
) -> Leaving:
    """The agent stops when `leash` returns. An outdated one starts itself again, unless a cluster does that for it."""
    home, preloaded = Settings.load(), PreloadedCode()
    home.require_writable()
    client, pool = AgentClient(home, url), open_pool(limits)
    preloaded.note_libraries()
    info = pool.describe(name or f"{socket.gethostname()}-{os.getpid()}", sweep)
    with work_folder(home, info.id) as scratch:
        context = Context(info, home, scratch, client, _say, preloaded)
        signal.signal(signal.SIGTERM, lambda *_: context.stopping.set())
        signal.signal(signal.SIGINT, lambda *_: _interrupt(context))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # its terminal has closed, and it is not under nohup
            signal.signal(signal.SIGHUP, lambda *_: context.stopping.set())
        if leash is not None:
            threading.Thread(target=_stop_after, args=(leash, context.stopping), daemon=True).start()
        output.say(f"Agent {info.name} is ready on {pool}{f', for sweep {sweep}' if sweep else ''}.")
        agent = Agent(context, pool, terms)
        why = agent.run()
    if why == "outdated" and not is_posted:
        _start_again(None if terms.count is None else terms.count - agent.taken)
    return why


def _start_again(count: int | None) -> None:
    """Replace this process with the same command, for the `count` trials that it has left."""
    processes.retire_fork_server()
    words = list(sys.orig_argv)
    if count is not None:
        words.insert(words.index("--") if "--" in words else len(words), f"--count={count}")
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, *words[1:]])


def orphaned(parent: int) -> Callable[[], None]:
    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(CHECK_SECONDS)

    return wait


def _interrupt(context: Context) -> None:
    (context.hurrying if context.stopping.is_set() else context.stopping).set()


def _say(line: str) -> None:
    """A full disk or a closed terminal must not end trials."""
    with suppress(OSError, SystemExit):
        output.say(line)


def _stop_after(leash: Callable[[], object], stopping: threading.Event) -> None:
    leash()
    stopping.set()
