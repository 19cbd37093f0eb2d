"""Runs the agent's main loop, which waits for a free device, leases a trial and starts it."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from isosweep.agent.attempt import Attempt
from isosweep.agent.context import CHECK_SECONDS, Context, Stopped, delete_abandoned_folders, touch_work_folder
from isosweep.agent.devices import DevicePool
from isosweep.agent.readiness import Readiness
from isosweep.client.errors import LeaseLost
from isosweep.errors import SweepError
from isosweep.protocol.agent_api import Assignment, CodeVersion, LeaseReply, LeaseRequest
from isosweep.trial.messages import Resources

_LONG_POLL_SECONDS = 25
_SHORT_POLL_SECONDS = 2
"""How long to wait for a lease while a GPU is busy that could take trials which the free ones cannot."""
_USAGE_SECONDS = 2

Leaving = Literal["done", "limit_reached", "stopped", "outdated"]
"""Why an agent exits.

- `done`: its sweeps have ended.
- `limit_reached`: it has run its count of trials, or has been idle for too long.
- `stopped`: it was told to stop.
- `outdated`: isosweep has changed on disk, so the agent must be started again.
"""


@dataclass(frozen=True)
class AgentOptions:
    """Says which work an agent takes, and when it exits. Slurm jobs store the field names, in `posting.json`."""

    count: int | None = None
    """The most trials to start."""
    exit_when_done: bool = False
    """Whether to exit once the sweeps have ended, instead of waiting for new ones."""
    ignore_code: bool = False
    """Whether to run a sweep even if its source code differs from the copy on this machine."""
    max_idle: float | None = None
    """How many seconds to go without a trial before exiting."""
    python: str | None = None
    """The Python that runs programs, if the user has chosen one."""


class Agent:
    """Leases trials from the controller, and runs each in a thread of its own.

    Only one thread leases, so a trial that needs several GPUs is not overtaken while it waits for them.
    """

    def __init__(self, context: Context, pool: DevicePool, options: AgentOptions) -> None:
        self._context = context
        self._pool = pool
        self._options = options
        self._readiness = Readiness(context, options.ignore_code)
        self._code_versions: list[CodeVersion] = []
        self._leasing_ended = threading.Event()
        self._exit_reason: Leaving | None = None
        self._attempt_threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []
        self.taken = 0
        """How many trials this agent has started."""

    def run(self) -> Leaving:
        """Run trials until the work is done or `context.stopping` is set, and return the reason for exiting.

        When the agent stops, its running trials are checkpointed and released. An error in any thread stops the agent,
        and is raised here.
        """
        context = self._context
        for work in (self._lease_trials, self._measure_usage):
            threading.Thread(target=self._run_thread, args=(work,), daemon=True).start()
        self._wait_for_end_of_leasing()
        if context.stopping.is_set() and self._is_busy():
            context.echo("Stopping. Trials first save their progress and are handed back; Ctrl-C now skips that.")
        for thread in list(self._attempt_threads):
            thread.join()
        reason = self._final_exit_reason()
        context.stopping.set()
        with suppress(SweepError):
            context.client.leave(context.info.id)
        if self._errors:
            raise self._errors[0]
        return reason

    def _wait_for_end_of_leasing(self) -> None:
        """Wait until the agent will lease no more trials. Stop it if it has been idle for longer than `max_idle`."""
        max_idle = self._options.max_idle
        last_busy_at = time.monotonic()
        is_checking = False
        while not self._leasing_ended.wait(CHECK_SECONDS) and not self._context.stopping.is_set():
            was_checking, is_checking = is_checking, self._readiness.is_checking
            if self._is_busy() or (was_checking and is_checking):  # A brief check comes before every request.
                last_busy_at = time.monotonic()
            elif max_idle is not None and time.monotonic() - last_busy_at > max_idle:
                self._context.echo(f"Leaving, after {max_idle:g} s with no trial.")
                self._exit_reason = "limit_reached"
                self._context.stopping.set()

    def _is_busy(self) -> bool:
        return any(thread.is_alive() for thread in self._attempt_threads)

    def _final_exit_reason(self) -> Leaving:
        """Return why the agent exits. An outdated one that was also told to stop must not be started again."""
        if self._context.stopping.is_set() and self._exit_reason in (None, "outdated"):
            return "stopped"
        return self._exit_reason or "limit_reached"

    def _mark_done(self) -> None:
        """Record that the agent's sweeps have all ended."""
        if self._exit_reason != "done":
            self._context.echo("The work is done.")
        self._exit_reason = "done"
        self._leasing_ended.set()

    def _measure_usage(self) -> None:
        """Keep the devices' usage up to date. It is sent with the next heartbeat or request for a lease."""
        context = self._context
        while not context.stopping.wait(_USAGE_SECONDS):
            context.info.usage = self._pool.usage()
            touch_work_folder(context.work_dir)

    def _lease_trials(self) -> None:
        """Lease and start a trial whenever a slot is free."""
        context = self._context
        self._warn_if_sweep_is_missing()
        while self._options.count is None or self.taken < self._options.count:
            self._pool.wait_for_free_slot()
            if self._leasing_ended.is_set() or context.stopping.is_set():
                return
            if context.preloaded.is_agent_outdated():
                context.echo(
                    "isosweep has changed on disk. This agent starts again once its running trials have ended."
                )
                self._exit_reason = "outdated"
                break
            reply = self._request_lease()
            if reply.done:
                self._mark_done()
                break
            if reply.assignment is None:
                continue
            if self._can_still_run(reply.assignment):
                self.taken += 1
                self._start_attempt(reply.assignment)
            else:
                Attempt(context, reply.assignment).release()
        self._leasing_ended.set()

    def _warn_if_sweep_is_missing(self) -> None:
        context = self._context
        if not context.info.sweep:
            return
        message = context.retry_until_reachable(partial(context.client.why_no_such_sweep, context.info.sweep))
        if message:
            context.echo(f"{message} This agent waits for one of that name.")

    def _request_lease(self) -> LeaseReply:
        """Tell the controller for which sweeps this machine is ready, and wait a while for a trial."""
        context = self._context
        context.info.code = {version.key: self._readiness.why_not_ready(version) for version in self._code_versions}
        context.info.cards = self._pool.cards()
        has_busy_card = not all(card.is_free for card in context.info.cards)
        request = LeaseRequest(
            agent=context.info,
            token=secrets.token_hex(16),
            exit_when_done=self._options.exit_when_done,
            wait=_SHORT_POLL_SECONDS if has_busy_card else _LONG_POLL_SECONDS,
        )
        reply = context.retry_until_reachable(partial(context.client.lease, request))
        if reply.code_versions:
            self._code_versions = reply.code_versions
        return reply

    def _can_still_run(self, assignment: Assignment) -> bool:
        """Return False if code or data has changed, or the agent was told to stop, while it waited for the lease."""
        if assignment.source is not None and self._readiness.why_not_ready(assignment.source):
            return False
        return not self._context.stopping.is_set() and not self._context.preloaded.is_agent_outdated()

    def _start_attempt(self, assignment: Assignment) -> None:
        """Run the trial in a new thread, and return once it has its devices."""
        has_devices = threading.Event()
        work = partial(self._run_attempt, assignment, has_devices)
        thread = threading.Thread(target=self._run_thread, args=(work,))
        thread.start()
        running = [other for other in self._attempt_threads if other.is_alive()]
        self._attempt_threads = [*running, thread]
        has_devices.wait()

    def _run_attempt(self, assignment: Assignment, has_devices: threading.Event) -> None:
        """Run one attempt, and free its devices. `has_devices` is set once it has them, or no longer needs them."""
        source = assignment.source
        attempt = Attempt(self._context, assignment, self._readiness.copy_of(source), self._readiness.python_of(source))
        resources: Resources | None = None

        def acquire_devices() -> Resources | None:
            nonlocal resources
            training = assignment.sweep.training
            resources = self._pool.take(training.devices, CHECK_SECONDS, training.precision)
            if resources is not None:
                has_devices.set()
            return resources

        try:
            receipt = attempt.run(acquire_devices)
            if receipt.done:
                self._mark_done()
        except LeaseLost:
            self._context.echo(f"trial {assignment.number} was stopped: it was cancelled, or its lease had run out")
        except BaseException:
            self._context.stopping.set()
            attempt.release()
            raise
        finally:
            has_devices.set()
            delete_abandoned_folders(self._context.settings)
            if resources is not None:
                self._pool.release(resources)

    def _run_thread(self, work: Callable[[], None]) -> None:
        """Do a thread's work. If it fails, stop the agent, and keep the error for `run` to raise."""
        try:
            work()
        except Stopped:
            pass
        except BaseException as error:
            self._errors.append(error)
            self._context.stopping.set()
