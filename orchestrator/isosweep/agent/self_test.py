"""Decides whether a recipe's failure was the trial's fault or this agent's.

The agent makes one update with the parameters of a trial that is known to train. If those fail here too, the machine is
at fault, and the failure does not count against the trial.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from isosweep.agent import processes
from isosweep.agent.context import CHECK_SECONDS, Context
from isosweep.agent.log_buffer import LogBuffer
from isosweep.agent.watchdog import Watchdog
from isosweep.protocol.agent_api import Assignment, Outcome
from isosweep.trial.messages import Job, TaskResult, TrialEnded

_UNEXPLAINED_CAUSES = ("error", "crashed")


def may_be_agents_fault(job: Job, ended: TrialEnded, has_trained: bool, trial_seconds: float) -> bool:
    """Return whether the way in which the job ended calls for a self-test.

    `has_trained` says whether it finished a batch in this attempt, and `trial_seconds` covers all its attempts.
    """
    if not job.can_self_test:  # The controller tries a failed program on another agent instead.
        return False
    if ended.outcome.state != "failed" or ended.outcome.cause not in _UNEXPLAINED_CAUSES:
        return False
    if trial_seconds > (job.sweep.limits.trial_time or math.inf):
        return False
    return ended.blames_machine or not has_trained


def assign_blame(
    context: Context, assignment: Assignment, job: Job, ended: TrialEnded, has_trained: bool, check: Callable[[], None]
) -> Outcome:
    """Run the self-test, and return the job's failure with the cause that the test points to.

    The cause is `unproven` if no trial is known to train yet, and `agent` if the test fails. Otherwise the trial is at
    fault, and the cause becomes `crashed`, which earns one more attempt, if its failure may be transient. `check` is
    called meanwhile, and may raise to cancel.
    """
    failure = ended.outcome
    known_good = context.retry_until_reachable(partial(context.client.self_test_params, assignment.token))
    if known_good.params is None:
        return failure.model_copy(update={"cause": "unproven"})
    test_job = replace(
        job, params=known_good.params, action="self-test with validation" if known_good.has_validated else "self-test"
    )
    test_failure = _run_self_test(context, assignment, test_job, check)
    if test_failure is not None and test_failure.cause in _UNEXPLAINED_CAUSES:
        return failure.model_copy(update={"cause": "agent"})
    may_be_transient = has_trained or ended.blames_machine or job.resume_from is not None
    if may_be_transient:
        return failure.model_copy(update={"cause": "crashed"})
    return failure


def _run_self_test(context: Context, assignment: Assignment, job: Job, check: Callable[[], None]) -> Outcome | None:
    """Run the job, and return how it failed, or None if it passed. Its output is kept small, and is never sent."""
    assert job.checkpoints is not None  # This is the attempt's own folder.
    log = LogBuffer(job.checkpoints / "self-test.log", context.client, assignment.token)
    with processes.started(job, log.file) as ranks:
        watchdog = Watchdog(assignment, ranks, log.file)
        while True:
            message = ranks.receive(CHECK_SECONDS)
            if isinstance(message, TaskResult):
                return None
            check()
            log.trim()
            watchdog.observe(message)
            if isinstance(message, TrialEnded):
                return message.outcome
            if failure := watchdog.find_failure(trial_seconds=0):
                return failure
