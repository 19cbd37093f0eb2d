"""`sweep agent`."""

import os
import signal
import socket
import threading

from isosweep import machine
from isosweep.agent import process
from isosweep.agent.agent import Agent
from isosweep.agent.attempt import CHECK_SECONDS, Context
from isosweep.agent.devices import Limits, Pool
from isosweep.cli import output
from isosweep.client import Client
from isosweep.errors import InputError
from isosweep.home import Home


def open_pool(limits: Limits) -> Pool:
    """This machine's devices, after saying what is wrong with its set-up."""
    misspelt = machine.misspelt_variables()
    for problem in misspelt:
        output.note(f"warning: {problem}")
    survey = process.survey()
    if misspelt and len(survey.gpus) > 1 and limits.devices is None and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise InputError("Not starting on every GPU, since that was probably not meant. Mend the variable's name.")
    pool = Pool(survey, limits)
    for problem in survey.problems:
        output.note(f"warning: {problem}")
    return pool


def run_agent(
    sweep: str | None,
    url: str | None,
    name: str | None,
    limits: Limits,
    count: int | None,
    exit_when_done: bool,
    parent: int | None,
) -> None:
    home, stopping = Home.load(), threading.Event()
    if name is not None and not 0 < len(name) <= 200:
        raise InputError("--name must have 1 to 200 characters.")
    context = Context(name or f"{socket.gethostname()}-{os.getpid()}", home, Client(home, url), stopping, output.say)
    pool = open_pool(limits)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    if parent is not None:
        threading.Thread(target=_stop_without, args=(parent, stopping), daemon=True).start()
    output.say(f"Agent {context.name} is ready on {pool}{f', for sweep {sweep}' if sweep else ''}.")
    Agent(context, pool, sweep, count, exit_when_done).run()


def _stop_without(parent: int, stopping: threading.Event) -> None:
    while not stopping.wait(CHECK_SECONDS):
        if os.getppid() != parent:
            stopping.set()
