"""Starts attempts, and stores what their agents send: heartbeats, reports, checkpoints, logs and outcomes.

Every call may be repeated, since its reply may have been lost. One that takes a `token` raises `LeaseEndedError` if
that attempt's lease has ended.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isosweep.checkpoints.store import PartialUpload
from isosweep.controller import agents_view
from isosweep.controller.controller import Controller, describe_not_running
from isosweep.controller.leases import Lease, LeaseEndedError
from isosweep.controller.running_sweep import RunningSweep
from isosweep.controller.trial_changes import apply_progress
from isosweep.errors import InputError
from isosweep.protocol.agent_api import (
    Assignment,
    DataFingerprint,
    DataOffer,
    FingerprintCheck,
    Heartbeat,
    LeaseReply,
    LeaseRequest,
    Outcome,
    Progress,
    PruneDecisions,
    Receipt,
    Renewal,
    Report,
    SelfTestParams,
    WandbRunInfo,
)
from isosweep.protocol.records import Checkpoint, DataDigests, LogKind
from isosweep.search.policies.base import Review, SlowStep
from isosweep.search.state import Timestamp
from isosweep.storage import trial_logs
from isosweep.storage.results import find_checkpoint_file
from isosweep.storage.tables import StoredTrial

_MAX_REVIEW_WAIT_SECONDS = 2
"""How long a report waits for its turn to run a review's slow step. After that, the review does without it."""


def lease_trial(controller: Controller, request: LeaseRequest) -> LeaseReply:
    """Give the agent the trial that the scheduler chooses, if there is one.

    A policy's slow step runs outside the lock that reports wait for, and the choice is then made again.
    """
    if request.exit_when_done:
        controller.agents.waiting_to_exit.add(request.agent.id)
    steps_done: dict[str, SlowStep[Any]] = {}
    if isinstance(reply := _try_lease(controller, request, steps_done), LeaseReply):
        return reply
    with controller.sampler_lock:
        while not isinstance(reply := _try_lease(controller, request, steps_done), LeaseReply):
            name, step = reply
            step.run()
            steps_done[name] = step
        return reply


def record_heartbeat(controller: Controller, token: str, heartbeat: Heartbeat) -> Renewal | None:
    """Renew a lease without taking the lock. Returns None if it is not in memory, and `confirm_lease` then says why."""
    lease = controller.leases.get(token)
    if lease is None:
        return None
    controller.leases.renew(lease)
    controller.agents.mark_seen(heartbeat.agent)
    lease.agent = heartbeat.agent
    lease.unstored_heartbeat = heartbeat
    return Renewal(next_seconds=controller.leases.heartbeat_seconds)


def confirm_lease(controller: Controller, token: str) -> Renewal:
    """Renew a lease under the lock, or raise the reason why there is none."""
    with controller.locked():
        controller.renew_lease(token)
    return Renewal(next_seconds=controller.leases.heartbeat_seconds)


def record_progress(controller: Controller, token: str, progress: Progress) -> None:
    """Store a trial's batch plan and applied rate, and pass its notes on to whoever follows the sweep."""
    with controller.locked():
        lease, sweep, trial = controller.renew_lease(token)
        if progress.packages and (difference := sweep.describe_package_difference(progress.packages)):
            sweep.events.add("note", f"Warning: {trial.agent} has {difference}", once=True)
        if changes := apply_progress(sweep, trial, progress):
            controller.update_trial(lease, changes)
        if progress.no_pause is not None:
            lease.is_pausing = False
        if progress.logs_own_metric:
            sweep.update(logs_own_metric=True)
        if progress.curves:
            controller.services.writer.set_curves(trial, progress.curves)
        if progress.plan:
            controller.services.writer.set_plan(token, progress.plan)
            sweep.events.add("batch_plan", f"trial {lease.number}: {progress.plan}")
        if progress.note:
            sweep.events.add("note", progress.note, once=True)


def add_reports(controller: Controller, token: str, reports: Sequence[Report]) -> PruneDecisions:
    """Store reports with the scheduler's verdicts, as far as one that is pruned, and say what the trial is to do."""
    is_review_due = False
    for report in reports:
        with controller.locked():
            lease, sweep, trial = controller.renew_lease(token)
            decision = controller.scheduler.on_report(sweep, trial, report)
            if decision.changes is not None:
                writer = controller.services.writer
                trial = writer.add_report(trial, token, report, decision.verdict, **decision.changes)
                sweep.observe(trial)
            if decision.verdict == "prune":
                return PruneDecisions(pruned_at=report.step)
            # A resumed trial may repeat earlier reports. It is not paused before it has caught up.
            if report.step == len(trial.curve) - 1 and not sweep.has_doubtful_reports:
                is_review_due |= sweep.policy.is_review_due(trial, Timestamp.now())
    if is_review_due and not lease.is_pausing and _review(controller, token) == "prune":
        return PruneDecisions(pruned_at=reports[-1].step)
    return PruneDecisions(pause=lease.is_pausing)


def check_data_fingerprint(controller: Controller, token: str, data: DataFingerprint) -> FingerprintCheck:
    """Compare a trial's data with that of the first trial that had the same data parameters."""
    with controller.locked():
        _, sweep, trial = controller.renew_lease(token)
        data_params = data.select_params(trial.params)
        if trial.seed is not None:  # A recipe may make its data from the seed.
            data_params = {**data_params, "seed": trial.seed}
        key = hashlib.sha256(json.dumps(data_params, sort_keys=True).encode()).hexdigest()
        known = sweep.stored.labels or {}
        if key not in known:
            sweep.update(labels=known | {key: (data.fingerprint, trial.agent)})
            return FingerprintCheck()
    expected, agent = known[key]
    if data.fingerprint == expected:
        return FingerprintCheck()
    reason = f"Its labels have the fingerprint {data.fingerprint}, but this sweep's, from {agent}, have {expected}."
    return FingerprintCheck(reason=reason)


def offer_data(controller: Controller, offer: DataOffer) -> DataDigests:
    """Return the digests of the sweep's `same_data`, after taking the agent's for them if it has none."""
    with controller.locked():
        sweep = controller.sweeps.get(offer.sweep)
        if sweep is None:
            raise InputError(describe_not_running(offer.sweep))
        if sweep.stored.data is None:
            sweep.update(data=offer.digests)
        return sweep.stored.data or offer.digests


def find_self_test_params(controller: Controller, token: str) -> SelfTestParams:
    """Return the parameters of a trial that is known to train, with which an agent can test itself."""
    with controller.locked():
        _, sweep, _ = controller.find_lease(token)
        trial = sweep.index.known_good
    if trial is None:
        return SelfTestParams(params=None)
    return SelfTestParams(params=trial.params, has_validated=bool(trial.curve))


def add_checkpoint(controller: Controller, token: str, checkpoint: Checkpoint, upload: PartialUpload | None) -> Receipt:
    """Store a checkpoint, and drop those that it replaces. `upload` is None if it is at `checkpoint_url`."""
    with controller.locked():
        lease, sweep, trial = controller.renew_lease(token)
        is_uploaded = upload is not None
        should_be_uploaded = sweep.spec.training.checkpoint_url is None
        if checkpoint.attempt != trial.attempts or is_uploaded != should_be_uploaded:
            raise InputError("This checkpoint is of another attempt, or was not put where the sweep keeps them.")
        if upload is not None:
            controller.services.checkpoint_store.commit(trial.run_id, upload)
        changes = controller.scheduler.on_checkpoint(sweep, trial, checkpoint, lease.agent)
        trial = controller.update_trial(lease, changes)
        return Receipt(trial=agents_view.of_trial(trial), folders_to_clean=sweep.take_pending_cleanups(trial.number))


def checkpoint_file(controller: Controller, token: str, name: str) -> Path | None:
    """Return the path of the checkpoint of that name, or None if the attempt's own trial has no such file."""
    with controller.locked():
        _, _, trial = controller.find_lease(token)
        return find_checkpoint_file(controller.services.checkpoint_store, trial, name)


def read_previous_history(controller: Controller, token: str) -> bytes:
    """Return the end of what the trial's previous attempt recorded for W&B."""
    with controller.locked():
        _, _, trial = controller.find_lease(token)
    return trial_logs.read_history_tail(controller.state_dir, trial, trial.attempts - 1)


def add_log(controller: Controller, token: str, kind: LogKind, offset: int, data: bytes) -> None:
    """Store a piece of the attempt's output or of its history for W&B."""
    with controller.locked():
        _, _, trial = controller.renew_lease(token)
    trial_logs.write_log(controller.state_dir, trial, kind, offset, data)


def finish_attempt(controller: Controller, token: str, outcome: Outcome) -> Receipt:
    """End an attempt with this outcome. If it has already ended in that way, only return the receipt again."""
    reader = controller.services.reader
    with controller.locked():
        attempt = reader.attempt(token) if controller.leases.get(token) is None else None
        if attempt is not None and attempt.ending is not None:
            if attempt.ending != outcome.state:
                raise LeaseEndedError
            trial = reader.trial(reader.sweep(attempt.sweep), attempt.number)  # Its error may be a later attempt's.
            return Receipt(trial=agents_view.of_own_trial(trial, outcome.error or outcome.instead_of_value))

        lease, sweep, _ = controller.renew_lease(token)
        trial = controller.end_attempt(lease, outcome, ending=outcome.state)
        done = lease.request is not None and _dismiss_if_done(controller, lease.request)
        record = agents_view.of_own_trial(trial, trial.error)  # The scheduler has made the error from this outcome.
        return Receipt(trial=record, folders_to_clean=sweep.take_pending_cleanups(), done=done)


def _review(controller: Controller, token: str) -> Review:
    """Have the policy review a running trial, with its slow step outside the lock. A pause is marked on the lease."""
    step = None
    if controller.sampler_lock.acquire(timeout=_MAX_REVIEW_WAIT_SECONDS):
        try:
            with controller.locked():
                _, sweep, trial = controller.renew_lease(token)
                step = sweep.policy.prepare_review(trial)
            step.run()
        finally:
            controller.sampler_lock.release()
    with controller.locked():
        lease, sweep, trial = controller.renew_lease(token)
        review = sweep.policy.review(trial, step, Timestamp.now())
        lease.is_pausing |= review == "pause"
        if sweep.index.paused or sweep.spec.limits.full_trials:
            controller.services.work_changed.notify()  # After the review, an idle agent may have work.
        return review


def _try_lease(
    controller: Controller, request: LeaseRequest, steps_done: dict[str, SlowStep[Any]]
) -> LeaseReply | tuple[str, SlowStep[Any]]:
    """Carry out the scheduler's decision, or return the name of a sweep and a slow step that it needs first."""
    agent = request.agent
    with controller.locked():
        if controller.leases.get(request.token):
            return LeaseReply(assignment=_make_assignment(controller, request))

        devices_held = controller.leases.devices_by_sweep()
        decision = controller.scheduler.next_trial(
            agent, devices_held, steps_done, controller.agents.live(), Timestamp.now()
        )
        for name, reason in decision.skipped.items():
            controller.sweeps[name].events.add("agent_refused", f"{agent.name} takes no trial: {reason}", once=True)
        if decision.code_versions:
            return LeaseReply(code_versions=decision.code_versions)

        choice = decision.choice
        if choice is None:
            for sweep in controller.open_sweeps(agent.sweep):
                if sweep.index.paused:  # The policy may just have found that none of them is worth going on with.
                    sweep.end_if_over()
        # If the token has been used, its lease ran out before our reply got through, and the agent will ask afresh.
        if choice is None or controller.services.reader.attempt(request.token) is not None:
            return LeaseReply(done=_dismiss_if_done(controller, request))
        if isinstance(choice, SlowStep):
            return decision.sweep, choice

        sweep = controller.sweeps[decision.sweep]
        trial = choice if isinstance(choice, StoredTrial) else sweep.add_trial(choice)
        _start_attempt(controller, sweep, trial, request)
        return LeaseReply(assignment=_make_assignment(controller, request))


def _start_attempt(controller: Controller, sweep: RunningSweep, trial: StoredTrial, request: LeaseRequest) -> None:
    agent = request.agent
    devices = agent.devices_for(sweep.spec)
    trial = controller.services.writer.start_attempt(trial, request.token, agent.name, devices)
    sweep.observe(trial)
    controller.leases.add(Lease(request.token, sweep.name, trial.number, devices))
    if trial.attempts == 1:
        origin = trial.sampler
    elif sweep.spec.counts_updates:
        origin = f"attempt {trial.attempts}, from update {trial.updates}"
    else:
        origin = f"attempt {trial.attempts}"
    line = f"trial {trial.number} started on {agent.name} ({origin})"
    sweep.events.add("trial_started", trial.with_varied_settings(line, sweep.spec))


def _make_assignment(controller: Controller, request: LeaseRequest) -> Assignment:
    """Attach the request to its lease, and return all that the agent needs to run the trial."""
    lease, sweep, trial = controller.renew_lease(request.token)
    lease.agent = request.agent
    lease.request = request
    wandb_location = sweep.stored.wandb.model_dump(exclude={"url"}) if sweep.stored.wandb else {}
    memory = request.agent.for_sweep(sweep.spec, only_free=True).memory
    return Assignment(
        token=lease.token,
        sweep=sweep.spec.for_trial(trial.budget, trial.seed),
        number=trial.number,
        attempt=trial.attempts,
        params=trial.params,
        tracking=WandbRunInfo(run_id=trial.run_id, attempt=trial.attempts, **wandb_location),
        source=sweep.code_version,
        checkpoints=trial.locate_checkpoints(sweep.spec),
        seconds=trial.seconds,
        lease_seconds=controller.leases.seconds,
        require_exact=controller.scheduler.prefers_larger_agent(
            sweep, trial, memory, controller.agents.live(), Timestamp.now()
        ),
        failed_modes=trial.failed_modes or [],
        has_restarted=trial.no_pause == "restarted",
        logs_own_metric=bool(sweep.stored.logs_own_metric),
    )


def _dismiss_if_done(controller: Controller, request: LeaseRequest) -> bool:
    """Return whether to tell the agent that it may exit, and if so stop waiting for it."""
    name = request.agent.sweep
    if not request.exit_when_done or not controller.have_all_ended(name):
        return False
    reader = controller.services.reader
    launched = reader.sweep_names() if name is None else reader.sweeps_launched_as(name)
    if not launched:
        return False  # The agent was started before its sweep.
    controller.agents.waiting_to_exit.discard(request.agent.id)
    return True
