"""The agent's loop: wait for a free device, lease a trial, start it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from isosweep.agent.attempt import CHECK_SECONDS, Attempt, Context, Stopped
from isosweep.agent.devices import Pool
from isosweep.client import LeaseLost
from isosweep.errors import SweepError
from isosweep.protocol import Assignment, LeaseRequest
from isosweep.trial.job import Resources

_LONG_POLL_SECONDS = 25


class Agent:
    """One thread leases, so a trial that needs several GPUs is not overtaken while it waits for them."""

    def __init__(
        self, context: Context, pool: Pool, sweep: str | None, count: int | None, exit_when_done: bool
    ) -> None:
        self._context, self._pool, self._count = context, pool, count
        self._request = LeaseRequest(
            agent=context.name,
            sweep=sweep,
            precisions=pool.precisions,
            exit_when_done=exit_when_done,
            wait=_LONG_POLL_SECONDS,
        )
        self._say_once: Callable[[str], None] = lru_cache(maxsize=1000)(context.say)
        self._finished = threading.Event()
        self._trials: list[threading.Thread] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        """Until the work is done or `stopping` is set. Running trials are then handed back."""
        threading.Thread(target=self._guarded, args=(self._lease_trials,), daemon=True).start()
        while not self._finished.wait(CHECK_SECONDS) and not self._context.stopping.is_set():
            pass
        for trial in list(self._trials):
            trial.join()
        if self._request.exit_when_done:
            with suppress(SweepError):
                self._context.client.leave(self._context.name)
        if self._errors:
            raise self._errors[0]

    def _lease_trials(self) -> None:
        context, taken = self._context, 0
        while self._count is None or taken < self._count:
            self._pool.wait_for_room()
            if self._finished.is_set() or context.stopping.is_set():
                return
            reply = context.patiently(lambda: context.client.lease(self._request))
            if reply.done:
                context.say("The work is done.")
                break
            if reply.assignment is not None:
                taken += 1
                self._start(reply.assignment)
        self._finished.set()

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
        try:
            while (resources := self._pool.take(assignment.sweep.training.devices, CHECK_SECONDS)) is None:
                attempt.keep_alive()
            placed.set()
            if attempt.run(resources, self._say_once):
                self._context.say("The work is done.")
                self._finished.set()
        except LeaseLost:
            self._context.say(f"trial {assignment.number} was stopped: its lease had ended")
        except BaseException:
            self._context.stopping.set()
            attempt.hand_back()
            raise
        finally:
            placed.set()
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
