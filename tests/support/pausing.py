"""Plays the agent of a `freeze_thaw` sweep against a real controller."""

from isosweep.protocol.agent_api import Outcome, Report

VALIDATIONS = 4
KEYS = {"method": "freeze_thaw", "training": {"budget": {"updates": VALIDATIONS}, "validations": VALIDATIONS}}
LIMITED = KEYS | {"run_cap": None, "limits": {"full_trials": 4}}


def lease(service):
    """Take a trial, in a sweep whose switches are known to cost nothing, so that the clock decides nothing."""
    for sweep in service.server.controller.open_sweeps():
        if sweep.spec.pauses_trials:
            costs = sweep.policy.switch_cost
            for _ in range(15):
                costs.on_start(-1, share=0, now=0)
                costs.on_report(-1, share=0.5, now=1)
                costs.on_report(-1, share=1, now=2)
                costs.on_pause(-1, now=2)
                costs.on_end(-1, now=2)
    return service.lease()


def report(held, step):
    return Report(step=step, value=(held.params["x"] - 0.9) ** 2 + VALIDATIONS - step, updates=step + 1)


def train(service, held, saves=True):
    """Run one attempt until it completes or is told to pause, and return its trial."""
    first_step = max((checkpoint.updates for checkpoint in held.checkpoints.checkpoints), default=0)
    for step in range(first_step, VALIDATIONS):
        if service.report(held.token, report(held, step)).pause:
            if saves:
                service.upload(held, step + 1, repr(held.params).encode())
            return service.agent.finish(held.token, Outcome(state="paused")).trial
    service.upload(held, VALIDATIONS, b"weights", resumable=False, is_result=True)
    return service.complete(held, report(held, step).value, updates=VALIDATIONS).trial


def run_to_the_end(service):
    while held := lease(service):
        train(service, held)
