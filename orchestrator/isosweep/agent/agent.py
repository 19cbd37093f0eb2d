"""The agent's loop: wait for a free device, lease a trial, start it."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from isosweep import source_code
from isosweep.agent.attempt import Attempt
from isosweep.agent.context import CHECK_SECONDS, Context, Stopped, clear_abandoned, show_life
from isosweep.agent.devices import DevicePool
from isosweep.client.connection import LeaseLost
from isosweep.errors import SweepError
from isosweep.protocol.agent_api import Assignment, CodeVersion, LeaseRequest
from isosweep.trial.messages import Resources

_WHEN_MISSING = "Start the agent in the folder that has the code, or copy the launcher's code here."
_WHEN_CHANGED = (
    "If you have mended the code, run the sweep's `sweep launch` command again. Otherwise, copy the launcher's code "
    "there, or start the agent with --ignore-code-mismatch."
)
_LONG_POLL_SECONDS = 25
_USAGE_SECONDS = 2

Leaving = Literal["done", "spent", "stopped", "outdated"]
"""Its sweeps have ended; it has had its count of trials, or idled too long; it was told to stop; or isosweep has
changed on disk, so that it must be started again."""


@dataclass(frozen=True)
class AgentOptions:
    """What the command line says about which work to take."""

    count: int | None = None
    exit_when_done: bool = False
    ignore_code: bool = False
    max_idle: float | None = None


class Agent:
    """One thread leases, so a trial that needs several GPUs is not overtaken while it waits for them."""

    def __init__(self, context: Context, pool: DevicePool, terms: AgentOptions) -> None:
        self._context, self._pool, self._terms = context, pool, terms
        self._sources: list[CodeVersion] = []
        self._finished = threading.Event()
        self._why: Leaving | None = None
        self._trials: list[threading.Thread] = []
        self._errors: list[BaseException] = []
        self.taken = 0
        """How many trials it has started."""

    def run(self) -> Leaving:
        """Until the work is done or `stopping` is set. Running trials are then handed back."""
        context = self._context
        for work in (self._lease_trials, self._measure):
            threading.Thread(target=self._guarded, args=(work,), daemon=True).start()
        self._wait()
        if context.stopping.is_set() and any(trial.is_alive() for trial in self._trials):
            context.say("Stopping: trials are checkpointed and handed back. Press Ctrl-C again not to wait for that.")
        for trial in list(self._trials):
            trial.join()
        if self._why == "outdated" and context.stopping.is_set():
            self._why = "stopped"
        why = self._why or ("stopped" if context.stopping.is_set() else "spent")
        context.stopping.set()
        with suppress(SweepError):
            context.client.leave(context.info.id)
        if self._errors:
            raise self._errors[0]
        return why

    def _wait(self) -> None:
        busy_at, most = time.monotonic(), self._terms.max_idle
        while not self._finished.wait(CHECK_SECONDS) and not self._context.stopping.is_set():
            if any(trial.is_alive() for trial in self._trials):
                busy_at = time.monotonic()
            elif most is not None and time.monotonic() - busy_at > most:
                self._context.say(f"Leaving, after {most:g} s with no trial.")
                self._why = "spent"
                self._context.stopping.set()

    def _measure(self) -> None:
        """The controller hears it with the next heartbeat, or request for a trial."""
        context = self._context
        while not context.stopping.wait(_USAGE_SECONDS):
            context.info.usage = self._pool.usage()
            show_life(context.scratch)

    def _is_done(self) -> None:
        if self._why != "done":
            self._context.say("The work is done.")
        self._why = "done"
        self._finished.set()

    def _lease_trials(self) -> None:
        context, terms = self._context, self._terms
        if (name := context.info.sweep) and (doubt := context.patiently(partial(context.client.doubt, name))):
            context.say(f"{doubt} This agent waits for one of that name.")
        while terms.count is None or self.taken < terms.count:
            self._pool.wait_for_room()
            if self._finished.is_set() or context.stopping.is_set():
                return
            if context.preloaded.is_agent_outdated():
                context.say("isosweep has changed on disk. This agent starts again once its running trials have ended.")
                self._why = "outdated"
                break
            context.info.code = {source.key: self._difference(source) for source in self._sources}
            options = {"exit_when_done": terms.exit_when_done, "wait": _LONG_POLL_SECONDS}
            request = LeaseRequest(agent=context.info, token=secrets.token_hex(16), **options)
            reply = context.patiently(partial(context.client.lease, request))
            self._sources = reply.sources or self._sources
            if reply.done:
                self._is_done()
                break
            if (assignment := reply.assignment) is None:
                continue
            has_other_code = assignment.source and self._difference(assignment.source)
            if context.stopping.is_set() or has_other_code or context.preloaded.is_agent_outdated():
                Attempt(context, assignment).hand_back()  # each may have come about during the long poll
            else:
                self.taken += 1
                self._start(assignment)
        self._finished.set()

    def _difference(self, source: CodeVersion) -> str | None:
        """Why this agent does not run that code."""
        if (difference := source_code.difference(source.code)) is None:
            return None
        if self._terms.ignore_code:
            self._context.say_once(f"warning: running {source.sweep} although {difference.text}.")
            return None
        reason = f"{difference.text}. {_WHEN_MISSING if difference.is_missing else _WHEN_CHANGED}"
        self._context.say_once(f"Taking no trial of {source.sweep}: {reason}")
        return reason

    def _start(self, assignment: Assignment) -> None:
        """Run the trial in a thread, and return once it has its devices."""
        placed = threading.Event()
        thread = threading.Thread(target=self._guarded, args=(lambda: self._attempt(assignment, placed),))
        thread.start()
        self._trials = [*(trial for trial in self._trials if trial.is_alive()), thread]
        placed.wait()

    def _attempt(self, assignment: Assignment, placed: threading.Event) -> None:
        attempt = Attempt(self._context, assignment)
        resources: Resources | None = None

        def take() -> Resources | None:
            nonlocal resources
            if resources := self._pool.take(assignment.sweep.training.devices, CHECK_SECONDS):
                placed.set()
            return resources

        try:
            if attempt.run(take).done:
                self._is_done()
        except LeaseLost:
            self._context.say(f"trial {assignment.number} was stopped: it was cancelled, or its lease had run out")
        except BaseException:
            self._context.stopping.set()
            attempt.hand_back()
            raise
        finally:
            placed.set()
            clear_abandoned(self._context.home)
            if resources is not None:
                self._pool.give_back(resources)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Stopped:
            pass
        except BaseException as error:
            self._errors.append(error)
            self._context.stopping.set()
