"""Holds the controller's state and the lock that guards it, and recovers when the database fails under it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from isosweep.checkpoints.store import FolderStore
from isosweep.controller.events import Notifier
from isosweep.controller.leases import AgentRegistry, Lease, LeaseEndedError, Leases
from isosweep.controller.running_sweep import RunningSweep, Services
from isosweep.controller.scheduler import Scheduler
from isosweep.controller.wandb_sweep_creator import WandbSweepCreator
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Outcome
from isosweep.search.policies.base import SlowStep
from isosweep.search.state import Timestamp
from isosweep.search.study import open_storage
from isosweep.storage.database import Database, Unavailable, own_database
from isosweep.storage.reader import Reader
from isosweep.storage.tables import Changes, StoredTrial
from isosweep.storage.writer import Writer
from isosweep.tracking.wandb_sweep import SweepStateUpdater

_RETRY_SECONDS = 0.5
"""How long after a failure the database is left alone."""
_PING_SECONDS = 1
_MIN_FLUSH_SECONDS = 1
_MAX_HEARTBEATS_STORED_PER_SECOND = 20
_STUCK_SECONDS = 4
"""How long a change may hold the lock before the database is taken to be locked or not answering."""
_MAX_GRACE_SECONDS = 10
"""The scheduler's `grace_seconds`, unless a lease is shorter."""
_KEEP_ENDED_SECONDS = 600
"""How long a sweep that has ended stays in memory, for whoever is following it."""

_EXPIRED = Outcome(state="failed", cause="killed", error="Its agent stopped answering.")


class SweepNotRunningError(Unavailable):
    """The lease is still good, but this controller has not been asked to run its sweep."""


class Controller:
    """Holds the running sweeps, their leases and the live agents.

    Everything changes inside `locked`. Heartbeats do not enter it, so nothing that holds the lock delays them.
    """

    def __init__(self, services: Services, state_dir: Path, lease_seconds: float) -> None:
        self.services = services
        self.state_dir = state_dir
        self.leases = Leases(lease_seconds)
        self.agents = AgentRegistry(lease_seconds)
        self.sweeps: dict[str, RunningSweep] = {}
        self.scheduler = Scheduler(self.sweeps, grace_seconds=min(_MAX_GRACE_SECONDS, lease_seconds))
        self.submit_lock = threading.Lock()
        """The lock that is held while a sweep is being submitted, which includes the wait for W&B."""
        self.sampler_lock = threading.Lock()
        """The lock that is held from a slow step until its choice is stored, so that each sees the one before."""
        self._lock = threading.Lock()
        self._locked_since = math.inf
        self._last_error: str | None = None
        """Why the latest change failed, until the state has been read again."""
        self._failed_at = 0.0
        self._flushed_at = 0.0
        self._pinged_at = 0.0
        self._has_had_sweeps = False
        self._wandb_creators: dict[str, WandbSweepCreator] = {}

    @property
    def is_done(self) -> bool:
        """Return whether the controller has had sweeps, and all of them have ended."""
        return self._has_had_sweeps and self.have_all_ended(None)

    @property
    def is_healthy(self) -> bool:
        """Return whether the database can be used. `tick` tries it every second, so this takes no lock."""
        return self._last_error is None and time.monotonic() - self._locked_since < _STUCK_SECONDS

    def have_all_ended(self, name: str | None) -> bool:
        """Return whether the sweeps that match the name have all ended, and none is being submitted."""
        return not self.open_sweeps(name) and not self.submit_lock.locked() and self._last_error is None

    def open_sweeps(self, name: str | None = None) -> list[RunningSweep]:
        """Return the sweeps that match the name and have not ended. It needs no lock."""
        return [sweep for sweep in list(self.sweeps.values()) if not sweep.has_ended and sweep.matches_name(name)]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock that guards every change. Raises `Unavailable` while the database cannot be used.

        After a failure nobody knows which of the last writes were kept, so the next holder reads the tables again.
        """
        with self._lock:
            if self._last_error is not None and time.monotonic() - self._failed_at < _RETRY_SECONDS:
                raise Unavailable(self._last_error)
            self._locked_since = time.monotonic()
            try:
                with self.services.reader.database.used():
                    if self._last_error is not None:
                        self._reload()
                    yield
            except (InputError, LeaseEndedError, SweepNotRunningError):
                raise
            except Exception as error:
                self._failed_at = time.monotonic()
                self._last_error = str(error) if isinstance(error, Unavailable) else "The controller met an error."
                raise
            finally:
                self._locked_since = math.inf

    def resume_all(self) -> None:
        """Run every stored sweep that has not ended."""
        with self.locked():
            for stored in self.services.reader.open_sweeps():
                self.create_wandb_sweep(self.load_sweep(stored.spec.name))

    def tick(self) -> None:
        """Do whatever is due by the clock, such as ending the leases that have expired. Call it often."""
        overdue = self.leases.find_overdue()
        with self.locked():
            for lease in overdue:
                # It may have ended, or been renewed, during the wait for the lock.
                if self.leases.get(lease.token) is lease and lease.deadline < time.monotonic():
                    self.end_attempt(lease, _EXPIRED, ending="expired")

            if time.monotonic() - self._pinged_at > _PING_SECONDS:
                self._pinged_at = time.monotonic()
                self.services.writer.ping()
            flush_seconds = max(_MIN_FLUSH_SECONDS, len(self.leases) / _MAX_HEARTBEATS_STORED_PER_SECOND)
            if time.monotonic() - self._flushed_at > flush_seconds:
                self._flush_heartbeats()

            live_agents = self.agents.live()
            for sweep in list(self.sweeps.values()):
                for trial, changes in self.scheduler.fail_stranded(sweep, live_agents, Timestamp.now()):
                    sweep.end_queued_trial(trial, changes)
                sweep.end_if_over()
                if sweep.has_ended and time.monotonic() - sweep.changed_at > _KEEP_ENDED_SECONDS:
                    del self.sweeps[sweep.name]
        self._help_policies_finish()
        self.services.wandb.send_due()

    def _help_policies_finish(self) -> None:
        """Run the slow steps that keep sweeps from ending. An agent's request would too, but all may have left."""
        if not self.sampler_lock.acquire(blocking=False):
            return
        try:
            for sweep in self.open_sweeps():
                with self.locked():
                    step = sweep.policy.finish(Timestamp.now())
                if isinstance(step, SlowStep):
                    step.run()
        finally:
            self.sampler_lock.release()

    def wake_long_polls(self) -> None:
        """Make every request that waits for a change look at the state again."""
        self.services.work_changed.notify()
        for sweep in list(self.sweeps.values()):
            sweep.events.changed.notify()

    def close(self) -> None:
        """Stop trying to create W&B sweeps."""
        for creator in self._wandb_creators.values():
            creator.close()

    # The caller of each method below must be inside `locked`.

    def load_sweep(self, name: str | None) -> RunningSweep:
        """Return the sweep of that name, or else the latest. From then on the controller runs it."""
        name = name or self.services.reader.sweep().spec.name
        if name not in self.sweeps:
            self.sweeps[name] = RunningSweep(self.services, self.scheduler, name)
            self._has_had_sweeps = True
            self._load_leases(self.sweeps[name])
        return self.sweeps[name]

    def forget_sweep(self, name: str) -> None:
        """Drop all that is in memory of a sweep that has been deleted."""
        self.sweeps.pop(name, None)
        if creator := self._wandb_creators.pop(name, None):
            creator.cancel()

    def create_wandb_sweep(self, sweep: RunningSweep, is_new: bool = False) -> WandbSweepCreator | None:
        """Start creating the sweep's native W&B sweep in the background. Returns None if it already has one."""
        if sweep.stored.wandb is not None:
            return None
        creator = self._wandb_creators.get(sweep.name)
        if creator is None or not creator.is_running:
            creator = WandbSweepCreator(sweep, self.locked, self.state_dir, is_new)
            self._wandb_creators[sweep.name] = creator
        return creator

    def find_lease(self, token: str) -> tuple[Lease, RunningSweep, StoredTrial]:
        """Return the lease that has this token, with its sweep and its trial.

        Raises `LeaseEndedError` if there is none, and `SweepNotRunningError` if only the database has it.
        """
        lease = self.leases.get(token)
        if lease is None:
            attempt = self.services.reader.attempt(token)
            if attempt is not None and attempt.ending is None:
                raise SweepNotRunningError(describe_not_running(attempt.sweep))
            raise LeaseEndedError
        sweep = self.sweeps[lease.sweep]
        return lease, sweep, sweep.trials[lease.number]

    def renew_lease(self, token: str) -> tuple[Lease, RunningSweep, StoredTrial]:
        """Return the lease that has this token with its sweep and its trial, and give it its full time again."""
        lease, sweep, trial = self.find_lease(token)
        self.leases.renew(lease)
        return lease, sweep, trial

    def update_trial(self, lease: Lease, changes: Changes) -> StoredTrial:
        """Store changes to the trial that the lease holds, and return that trial."""
        (trial,) = self.services.writer.update_running([(self._trial_of(lease), lease.token, changes)])
        self.sweeps[lease.sweep].observe(trial)
        return trial

    def end_attempt(self, lease: Lease, outcome: Outcome, ending: str) -> StoredTrial:
        """End a lease, store what the scheduler makes of its outcome, and return the trial."""
        sweep = self.sweeps[lease.sweep]
        trial = self._trial_of(lease)
        changes = self.scheduler.on_attempt_end(sweep, trial, outcome, lease.agent, self.agents.live(), Timestamp.now())
        return self._end_lease(lease, ending, changes | _time_spent(trial, lease, outcome.seconds))

    def cancel_attempt(self, lease: Lease) -> None:
        """End a lease, and cancel its trial."""
        trial = self._trial_of(lease)
        self._end_lease(lease, "cancelled", self.scheduler.on_cancel(trial) | _time_spent(trial, lease))

    def _end_lease(self, lease: Lease, ending: str, changes: Changes) -> StoredTrial:
        trial = self.services.writer.end_attempt(self._trial_of(lease), lease.token, ending, **changes)
        self.leases.remove(lease)
        self.sweeps[lease.sweep].observe_ending(trial, ended_on=lease.agent)
        return trial

    def _trial_of(self, lease: Lease) -> StoredTrial:
        return self.sweeps[lease.sweep].trials[lease.number]

    def _flush_heartbeats(self) -> None:
        """Store the updates and seconds of the latest heartbeats, all in one transaction."""
        self._flushed_at = time.monotonic()
        leases = []
        updates = []
        for lease in self.leases:
            heartbeat = lease.unstored_heartbeat
            if heartbeat is None:
                continue
            trial = self._trial_of(lease)
            changes = _time_spent(trial, lease)
            if heartbeat.updates is not None:
                changes["updates"] = max(trial.updates, heartbeat.updates)  # A later report may have overtaken it.
            lease.unstored_heartbeat = None
            leases.append(lease)
            updates.append((trial, lease.token, changes))
        if not updates:
            return
        for lease, trial in zip(leases, self.services.writer.update_running(updates), strict=True):
            self.sweeps[lease.sweep].observe(trial)

    def _reload(self) -> None:
        """Read all sweeps and leases from the tables again."""
        self.services.writer.ping()
        for sweep in self.sweeps.values():
            sweep.reload()
            self._load_leases(sweep)
        self._last_error = None
        self.wake_long_polls()

    def _load_leases(self, sweep: RunningSweep) -> None:
        """Make the sweep's leases in memory match its open attempts in the tables."""
        attempts = {attempt.token: attempt for attempt in self.services.reader.open_attempts(sweep.stored.id)}
        for lease in self.leases:
            if lease.sweep == sweep.name and lease.token not in attempts:
                self.leases.remove(lease)
        for attempt in attempts.values():
            self.leases.add(Lease(attempt.token, sweep.name, attempt.number, attempt.devices))


@contextmanager
def opened(database: Database, state_dir: Path, lease_seconds: float, tells_wandb: bool = True) -> Iterator[Controller]:
    """Lock and migrate the database, and yield a controller for it that runs no sweep yet.

    Without `tells_wandb`, changes of a sweep's state are not sent to W&B.
    """
    with ExitStack() as stack:
        writer = Writer(stack.enter_context(own_database(database)))
        reader = Reader(database)
        stack.callback(reader.close)
        wandb = SweepStateUpdater(tells_wandb)
        stack.callback(wandb.close)
        with database.used():
            studies = open_storage(database)
        stack.callback(studies.engine.dispose)
        checkpoint_store = FolderStore(state_dir, str(database))
        checkpoint_store.delete_partial_uploads()
        services = Services(reader, writer, studies, checkpoint_store, wandb, Notifier())
        controller = Controller(services, state_dir, lease_seconds)
        stack.callback(controller.close)
        yield controller


def describe_not_running(name: str) -> str:
    """Return the message for a sweep that has not ended, but that this controller has not been asked to run."""
    return f"The controller is not running sweep {name}. `sweep launch` continues it."


def _time_spent(trial: StoredTrial, lease: Lease, reported_seconds: float = 0) -> Changes:
    """Return the trial's `seconds` and `device_seconds`, brought up to date.

    Time is counted by agents, so that a week in which everything was switched off costs nothing.
    """
    seconds = max(trial.seconds, reported_seconds)
    heartbeat = lease.unstored_heartbeat
    if heartbeat is not None:
        seconds = max(seconds, heartbeat.seconds)
    device_seconds = trial.device_seconds + (seconds - trial.seconds) * lease.devices
    return {"seconds": seconds, "device_seconds": device_seconds}
