"""What agents ask of the controller. Each call may be repeated, since its reply may have been lost."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from isosweep.checkpoint_store import PartialUpload, checkpoint_path
from isosweep.controller import scheduler
from isosweep.controller.controller import Controller
from isosweep.controller.leases import Lease, StaleAttempt
from isosweep.controller.running_sweep import RunningSweep
from isosweep.errors import InputError
from isosweep.protocol.agent_api import (
    MOST_REPORTS,
    AgentInfo,
    Assignment,
    DataFingerprint,
    FingerprintCheck,
    Heartbeat,
    LeaseReply,
    LeaseRequest,
    Outcome,
    Progress,
    PruneDecision,
    Receipt,
    Renewal,
    Report,
    SelfTestParams,
    WandbRunInfo,
)
from isosweep.protocol.records import Checkpoint, LogKind
from isosweep.search.samplers import Suggestion
from isosweep.storage import trial_logs
from isosweep.storage.tables import PRUNED_AT, StoredTrial


@dataclass(frozen=True)
class _SampleNeeded:
    sweep: str
    run_sampler: Callable[[], Suggestion | None]


def lease(controller: Controller, request: LeaseRequest) -> LeaseReply:
    """A trial from the sweep that holds the fewest devices, or has waited longest, of those that the agent can run.

    A sampler may take seconds, so it runs outside the lock that reports wait for, and the choice is then made again.
    """
    if request.exit_when_done:
        controller.roster.leaving.add(request.agent.id)
    samples: dict[str, Suggestion | None] = {}
    if isinstance(answer := _try_lease(controller, request, samples), LeaseReply):
        return answer
    with controller.sampling:
        while isinstance(answer := _try_lease(controller, request, samples), _SampleNeeded):
            samples[answer.sweep] = answer.run_sampler()
    return answer


def why_too_old(controller: Controller, agent: AgentInfo) -> str | None:
    """Return what to tell an agent that must be upgraded before it can work on one of its sweeps."""
    for sweep in list(controller.sweeps.values()):
        if not sweep.ended and sweep.answers_to(agent.sweep) and (reason := sweep.why_too_old(agent)):
            return f"This agent takes no trial of {sweep.name}: {reason}"
    return None


def heartbeat(controller: Controller, token: str, beat: Heartbeat) -> Renewal | None:
    """Takes no lock. None if the lease is not in memory, and then `confirm` says why."""
    if (held := controller.leases.get(token)) is None:
        return None
    controller.leases.renew(held)
    controller.roster.hear(beat.agent)
    held.agent, held.unwritten = beat.agent, (beat.updates, beat.seconds)
    return Renewal(next_seconds=controller.leases.heartbeat_seconds)


def confirm(controller: Controller, token: str) -> Renewal:
    with controller.changing():
        controller.held(token)
    return Renewal(next_seconds=controller.leases.heartbeat_seconds)


def progress(controller: Controller, token: str, news: Progress) -> None:
    with controller.changing():
        held, sweep, _ = controller.held(token)
        if values := news.fields:
            controller.note(held, **values)
        if news.plan:
            controller.services.writer.note_plan(token, news.plan)
            sweep.journal.add(f"trial {held.number}: {news.plan}")
        if news.note:
            sweep.journal.add(news.note, once=True)


def report(controller: Controller, token: str, validation: Report) -> PruneDecision:
    """A report that comes again, after a lost reply or a resume, keeps its first value and its first verdict."""
    with controller.changing():
        held, sweep, trial = controller.held(token)
        if validation.step > len(trial.curve):
            raise InputError(f"Validation {validation.step} came before validation {len(trial.curve)}.")
        memo = trial.memo or {}
        if validation.step < len(trial.curve):
            return PruneDecision(prune=validation.step == memo.get(PRUNED_AT))
        values = validation.model_dump(include={"updates", "metrics", "noise_scale"}, exclude_none=True)
        values |= {"curve": [*trial.curve, validation.value], "value": validation.so_far}
        sweep.search.observe(trial.model_copy(update=values))  # first, so that value and verdict are stored together
        prune, notes = sweep.search.judge(held.number)
        if prune:
            notes[PRUNED_AT] = validation.step
        controller.note(held, **values, memo=memo | notes or None)
        return PruneDecision(prune=prune)


def attest(controller: Controller, token: str, labels: DataFingerprint) -> FingerprintCheck:
    """Trials with the same data parameters must have the labels that the first of them had."""
    with controller.changing():
        _, sweep, trial = controller.held(token)
        settings = labels.select_params(trial.params)
        key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        known = sweep.stored.labels or {}
        first, agent = known.get(key, (labels.fingerprint, trial.agent))
        if key not in known:
            sweep.update(labels=known | {key: (first, agent)})
    reason = f"Its labels have the fingerprint {labels.fingerprint}, but this sweep's, from {agent}, have {first}."
    return FingerprintCheck(reason=None if first == labels.fingerprint else reason)


def control(controller: Controller, token: str) -> SelfTestParams:
    with controller.changing():
        trial = controller.find(token)[1].tally.control
    return (
        SelfTestParams(params=trial.params, has_validated=bool(trial.curve)) if trial else SelfTestParams(params=None)
    )


def add_checkpoint(controller: Controller, token: str, point: Checkpoint, draft: PartialUpload | None) -> Receipt:
    """`draft` is its file, unless that is at the sweep's own URL."""
    with controller.changing():
        held, sweep, trial = controller.held(token)
        if point.attempt != trial.attempts or (draft is None) == (sweep.spec.training.checkpoint_url is None):
            raise InputError("This checkpoint is of another attempt, or was not put where the sweep keeps them.")
        if draft is not None:
            controller.services.archive.keep(draft, trial, point)
        trial = controller.note(held, **scheduler.with_checkpoint(trial, point, held.agent, sweep.spec.recipe is None))
        return Receipt(trial=trial.record, untidy=sweep.take_untidy(trial.number))


def checkpoint_file(controller: Controller, token: str, name: str) -> Path | None:
    with controller.changing():
        return checkpoint_path(controller.home, controller.find(token)[2], name)


def previous_history(controller: Controller, token: str) -> bytes:
    with controller.changing():
        trial = controller.find(token)[2]
    return trial_logs.history_tail(controller.home, trial, trial.attempts - 1)


def add_log(controller: Controller, token: str, kind: LogKind, offset: int, data: bytes) -> None:
    with controller.changing():
        trial = controller.held(token)[2]
    trial_logs.write_log(controller.home, trial, kind, offset, data)


def finish(controller: Controller, token: str, outcome: Outcome) -> Receipt:
    with controller.changing():
        if controller.leases.get(token) is None and (ended := controller.services.reader.attempt(token)):
            if ended.ending == outcome.state:
                stored = controller.services.reader.sweep(ended.sweep)
                return Receipt(trial=controller.services.reader.trial(stored, ended.number).record)
            if ended.ending is not None:
                raise StaleAttempt
        held, sweep, _ = controller.held(token)
        trial = controller.end(held, outcome.state, outcome)
        done = held.asked is not None and _dismiss(controller, held.asked)
        return Receipt(trial=trial.record, untidy=sweep.take_untidy(), done=done)


def _in_turn(controller: Controller, sweeps: list[RunningSweep]) -> list[RunningSweep]:
    devices: Counter[str] = Counter()
    for held in controller.leases if len(sweeps) > 1 else ():
        devices[held.sweep] += held.devices
    return sorted(sweeps, key=lambda sweep: (devices[sweep.name], sweep.served_at))


def _try_lease(
    controller: Controller, request: LeaseRequest, samples: dict[str, Suggestion | None]
) -> LeaseReply | _SampleNeeded:
    """`samples` holds what the samplers have found for this request so far, by sweep."""
    agent = request.agent
    with controller.changing():
        if controller.leases.get(request.token):
            return LeaseReply(assignment=_assignment(controller, request))
        sweeps = [sweep for sweep in controller.sweeps.values() if not sweep.ended and sweep.answers_to(agent.sweep)]
        sources = [sweep.source for sweep in sweeps if sweep.source]
        if any(source.key not in agent.code for source in sources):
            return LeaseReply(sources=sources)
        active = [sweep for sweep in sweeps if sweep.stored.state != "paused" and not sweep.is_held_back]
        for sweep in _in_turn(controller, active):
            if objection := sweep.objection(agent):
                sweep.journal.add(f"{agent.name} takes no trial: {objection}", once=True)
                continue
            trial = sweep.queued_for(agent)
            if trial is None and not sweep.may_sample:
                continue
            if controller.services.reader.attempt(request.token) is not None:
                break  # its lease ran out before the reply got through, and the agent will ask afresh
            if trial is None:
                if sweep.name not in samples and (run_sampler := sweep.search.prepare_sampler()):
                    return _SampleNeeded(sweep.name, run_sampler)
                trial = sweep.add(sweep.search.complete(samples.get(sweep.name), sweep.tally.sampled))
            _grant(controller, sweep, trial, request)
            return LeaseReply(assignment=_assignment(controller, request))
        return LeaseReply(done=_dismiss(controller, request))


def _grant(controller: Controller, sweep: RunningSweep, trial: StoredTrial, request: LeaseRequest) -> None:
    agent, services = request.agent, controller.services
    devices = agent.devices_for(sweep.spec)
    trial = sweep.put(services.writer.lease(trial, request.token, agent.name, devices))
    controller.leases.add(Lease(request.token, sweep.name, trial.number, devices))
    sweep.served_at = time.monotonic()
    origin = trial.sampler if trial.attempts == 1 else f"attempt {trial.attempts}, from update {trial.updates}"
    sweep.journal.add(f"trial {trial.number} started on {agent.name} ({origin}): {trial.settings}")


def _assignment(controller: Controller, request: LeaseRequest) -> Assignment:
    held, sweep, trial = controller.held(request.token)
    held.agent, held.asked = request.agent, request
    where = sweep.stored.wandb.model_dump(exclude={"url"}) if sweep.stored.wandb else {}
    return Assignment(
        token=held.token,
        sweep=sweep.spec,
        number=trial.number,
        attempt=trial.attempts,
        params=trial.params,
        tracking=WandbRunInfo(run_id=trial.run_id, attempt=trial.attempts, **where),
        source=sweep.source,
        holdings=trial.holdings(sweep.spec),
        seconds=trial.seconds,
        lease_seconds=controller.leases.seconds,
        most_reports=MOST_REPORTS,
    )


def _dismiss(controller: Controller, request: LeaseRequest) -> bool:
    """Whether to tell the agent that it may exit."""
    name, reader = request.agent.sweep, controller.services.reader
    if not request.exit_when_done or not controller.all_ended(name):
        return False
    known = reader.names() if name is None else reader.family(name)
    if known:
        controller.roster.leaving.discard(request.agent.id)
    return bool(known)
