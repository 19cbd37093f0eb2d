"""Stands in for the agent, so that a trial's session and runners can be tested in the test's own process."""

from isosweep.protocol.agent_api import PruneDecision, Report, WandbRunInfo
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.schema import Sweep
from isosweep.trial.messages import Job, Resources, TrialEnded

RECIPE = {"recipe": "toy:build", "training": {"budget": {"updates": 6}, "validations": 3}}
PROGRAM = {"program": "train.py"}


def make_job(folder, kind, summary=None, attempt=1, resumed_number=-1, pattern=None, name="loss", **keys):
    """Return a job that trains a `RECIPE` or a `PROGRAM`, and keeps its files in that folder."""
    metric = {"name": name, "summary": summary, "pattern": pattern}
    sweep = Sweep(name="s", method="grid", metric=metric, parameters={"x": {"values": [1]}}, **kind | keys)
    run_info = WandbRunInfo(run_id="run0", attempt=attempt)
    return Job("train", sweep, 0, {"x": 1}, Resources(), folder, run_info, "agent0", folder, None, resumed_number)


class FakeChannel:
    """Keeps what a trial sends, prunes it at the step `prune_at`, and accepts any outcome."""

    def __init__(self, prune_at=None):
        self.prune_at = prune_at
        self.request = None
        self.messages = []

    def sent(self, message_class):
        return [message for message in self.messages if isinstance(message, message_class)]

    def send(self, message):
        self.messages.append(message)

    def ask(self, message):
        self.send(message)
        if isinstance(message, Report):
            return PruneDecision(prune=message.step == self.prune_at)
        assert isinstance(message, TrialEnded)
        if message.outcome.state == "released":
            return None
        return TrialRecord(number=0, state=message.outcome.state, value=message.outcome.value, params={}, attempts=1)

    def stop_request(self):
        return self.request
