"""One lease: keeping it alive, and carrying messages between the trial's process and the controller."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from isosweep.agent import process
from isosweep.client import Client, LeaseLost, Unreachable
from isosweep.home import Home
from isosweep.protocol import Assignment, Outcome, Progress, Report, TrialRecord
from isosweep.trial.job import Job, Resources

T = TypeVar("T")

CHECK_SECONDS = 0.2
"""How soon a wait notices that the agent is stopping."""


class Stopped(Exception):
    """The agent was told to stop."""


@dataclass
class Context:
    """What an agent's attempts share."""

    name: str
    home: Home
    client: Client
    stopping: threading.Event
    say: Callable[[str], None]

    def patiently(self, call: Callable[[], T]) -> T:
        """Repeat a call until a controller answers it."""
        pause = 0.0
        while True:
            try:
                return call()
            except Unreachable as error:
                if not pause:
                    self.say(f"{error} Waiting for it.")
                pause = min(pause + 0.05, 0.5)
                if self.stopping.wait(pause):
                    raise Stopped from None


class Attempt:
    def __init__(self, context: Context, assignment: Assignment) -> None:
        self._context, self._assignment = context, assignment
        self._trial = TrialRecord(number=assignment.number, state="running", params=assignment.params)
        self._heard_at = time.monotonic()

    def keep_alive(self) -> None:
        """Send a heartbeat if one is due. Raises `Stopped` or `LeaseLost` when the attempt should end."""
        if self._context.stopping.is_set():
            raise Stopped
        if time.monotonic() - self._heard_at > self._assignment.lease_seconds / 4:
            self._heard_at = time.monotonic()
            with suppress(Unreachable):
                self._context.client.progress(self._assignment.token, Progress())

    def run(self, resources: Resources, say_once: Callable[[str], None]) -> bool:
        """Run the trial to its end. Returns whether the agent's sweeps have all ended with it."""
        context, assignment, token = self._context, self._assignment, self._assignment.token
        context.say(f"trial {assignment.number} of {assignment.sweep.name} started: {self._trial.settings}")
        log = context.home.folder("logs") / f"{assignment.tracking.run_id}.log"
        job = Job(
            "train",
            assignment.sweep,
            assignment.number,
            assignment.params,
            resources,
            context.home.home,
            assignment.tracking,
            context.name,
        )
        with process.started(job, log) as ranks:
            while not isinstance(message := ranks.receive(CHECK_SECONDS), Outcome):
                self.keep_alive()
                if isinstance(message, Report):
                    ranks.reply(context.patiently(lambda: context.client.report(token, message)))
                elif isinstance(message, Progress):
                    self._pass_on(message, say_once)
            if message.error and not message.bad_input and log.exists() and log.stat().st_size:
                message.error += f"\nIts output is in {log} on {context.name}."
            receipt = context.patiently(lambda: context.client.finish(token, message))
            ended = self._trial.model_copy(update=message.model_dump(exclude={"bad_input"}))
            context.say(ended.summary(assignment.sweep.metric.name))
            ranks.reply(True)
            ranks.let_finish()
        return receipt.done

    def hand_back(self) -> None:
        """If the controller does not hear it, the lease runs out instead."""
        with suppress(Unreachable, LeaseLost):
            self._context.client.finish(self._assignment.token, Outcome(state="released"))
            self._context.say(f"trial {self._assignment.number} was handed back")

    def _pass_on(self, news: Progress, say_once: Callable[[str], None]) -> None:
        client, token = self._context.client, self._assignment.token
        if news.note:
            say_once(news.note)
        if news.plan:
            self._context.say(f"trial {self._assignment.number}: {news.plan}")
            self._context.patiently(lambda: client.progress(token, news))
        else:
            with suppress(Unreachable):
                client.progress(token, news)
