"""Defines `Policy`, which is all that the controller knows of a search method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

from isosweep.search.samplers import Suggestion
from isosweep.search.state import SearchState, Timestamp
from isosweep.storage.tables import Changes, StoredTrial

T = TypeVar("T")


class SlowStep(Generic[T]):
    """Holds a computation that may take seconds, which a policy leaves to its caller to run outside the lock.

    It works on its own copy of the trials. Only one step may run at a time.
    """

    result: T

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute

    def run(self) -> None:
        """Compute `result`."""
        self.result = self._compute()


Choice = StoredTrial | Suggestion | SlowStep[Any] | None
"""What a free slot gets: a trial that goes on, a new trial, a step to run before asking again, or nothing for now."""
Review = Literal["continue", "pause", "prune"]
"""What a running trial does after a review."""


class Policy(ABC):
    """Decides what one sweep's free slots run, whether a trial keeps its slot, and which paused trials are given up.

    A policy only reads its sweep, and keeps to the sweep's limits. It stores nothing and reads no clock, and after a
    restart a new one must go on from the trials alone. One that never pauses a trial needs only `choose`.
    """

    def __init__(self, sweep: SearchState) -> None:
        self._sweep = sweep

    def observe(self, previous: StoredTrial | None, trial: StoredTrial, now: Timestamp | None) -> None:  # noqa: B027
        """Take in a trial's latest state. `now` is None if that is no news, but is being read from the tables."""

    @abstractmethod
    def choose(self, may_take: Callable[[StoredTrial], bool], done: SlowStep[Any] | None, now: Timestamp) -> Choice:
        """Return what a free slot runs, when no queued trial is waiting for it.

        `may_take` says which paused trials the slot's agent can run. `done` is the step that the previous call for this
        slot returned, which has been run since.
        """

    def is_review_due(self, trial: StoredTrial, now: Timestamp) -> bool:
        """Return whether a running trial may lose its slot after its latest report."""
        return False

    def prepare_review(self, trial: StoredTrial) -> SlowStep[Any]:
        """Return the step that `review` needs for this trial."""
        return SlowStep(lambda: None)

    def review(self, trial: StoredTrial, done: SlowStep[Any] | None, now: Timestamp) -> Review:
        """Decide whether a running trial keeps its slot. `done` is None if there was no time to run its step."""
        return "continue"

    def must_wait(self, trial: StoredTrial, now: Timestamp) -> bool:
        """Return whether a running trial whose attempt has been cut short is paused, instead of being queued again."""
        return False

    def finish(self, now: Timestamp) -> list[tuple[StoredTrial, Changes]] | SlowStep[Any]:
        """Return the paused trials that will never go on with the changes that end them, or a step to run first.

        A sweep cannot end while it has paused trials, so call this regularly.
        """
        return []
