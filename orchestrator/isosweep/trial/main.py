"""Sets up a process that the fork server has made, and starts the recipe, the program or the task that it is for."""

import faulthandler
import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from isobatch import SplitWarning
from isosweep.protocol.agent_api import Progress
from isosweep.script.connection import as_message
from isosweep.trial import supervisor
from isosweep.trial.failures import ending_of_error
from isosweep.trial.messages import Channel, Job

SHOW_STACK = signal.SIGQUIT
"""The signal that makes a trial print its stack. SIGUSR1 and SIGUSR2 are left to the cluster."""
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
"""The signals that a terminal or cluster sends to every process. The fork server and the supervisors block them."""


@dataclass(frozen=True)
class Launch:
    """Says what a forked process is to run, and in which environment."""

    target: str
    """The `module:function` to call with `argument` and the channel. It is text, so the agent need not import it."""
    argument: Any
    environment: dict[str, str]
    log: Path | None
    """Where output goes. None is the parent's standard error."""
    work_dir: Path | None = None
    """The work folder, if the target is a job."""


def main(launch: Launch, connection: Connection, control_pipe: Connection) -> None:
    """Run the target under a supervisor. `connection` leads to the agent, and `control_pipe` is the supervisor's."""
    supervisor.fork_trial(control_pipe, connection, launch.work_dir)
    channel = Channel(connection)
    channel.obey_sigterm()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    os.environ.clear()
    os.environ.update(launch.environment)
    multiprocessing.set_start_method("fork", force=True)  # Loader workers then start warm too.
    _redirect_output(launch.log)
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(SHOW_STACK, 2, all_threads=False)
    _forward_notes(channel)
    try:
        target = pkgutil.resolve_name(launch.target)
        target(launch.argument, channel)
    except (Exception, SystemExit) as error:
        channel.ask(ending_of_error(error))


def run_job(job: Job, channel: Channel) -> None:
    """Start the job's program, or do with its recipe what the job asks."""
    if job.sweep.recipe is None:
        target = "program.runner:run"
    elif job.action == "train":
        target = "recipe.runner:train"
    else:
        target = "tasks:self_test" if job.action.startswith("self-test") else f"tasks:{job.action}"
    run = pkgutil.resolve_name(f"isosweep.trial.{target}")  # These load torch, and the agent imports this module.
    if job.code is not None:
        job.code.enter()
    if job.placement is not None:  # Lightning has read the rank already, as the fork server imported it.
        pkgutil.resolve_name("lightning.pytorch.utilities:rank_zero_only").rank = job.placement.rank
    run(job, channel)


def _redirect_output(log: Path | None) -> None:
    if log is not None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    os.dup2(2, 1)  # The parent's standard output may be reserved for JSON.
    sys.stdout = sys.stderr


def _forward_notes(channel: Channel) -> None:
    """Send our own log messages and split warnings to the agent, which shows them and passes them on."""

    class NoteHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            is_rank_zero = os.environ.get("LOCAL_RANK", "0") == "0"
            if is_rank_zero and not getattr(record, "is_plan", False):  # The plan is sent as a message of its own.
                channel.send(Progress(note=as_message(record.getMessage())))

    for logger in map(logging.getLogger, ("isobatch", "isosweep")):
        logger.handlers = [NoteHandler()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    original_show_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *where: Any, **rest: Any) -> None:
        if issubclass(category, SplitWarning):
            channel.send(Progress(note=f"Warning: {message}"))
        else:
            original_show_warning(message, category, *where, **rest)

    warnings.showwarning = show_warning
