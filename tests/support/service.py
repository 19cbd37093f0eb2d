"""A real controller on a real socket and database, in this process, with calls made as agents make them."""

import hashlib
import secrets
from contextlib import ExitStack

import optuna

from isosweep.client.agent_client import AgentClient
from isosweep.client.operator_client import OperatorClient
from isosweep.controller.listen import Listen
from isosweep.controller.server import Server
from isosweep.protocol.agent_api import AgentInfo, LeaseRequest, Outcome, PruneDecision
from isosweep.protocol.operator_api import ActionRequest, Submission
from isosweep.protocol.records import Checkpoint
from isosweep.settings import Settings
from isosweep.sweepfile.schema import Sweep


def sweep(**keys):
    values = {"name": "s", "recipe": "m:f", "method": "random", "metric": {"name": "v"}, "run_cap": 2}
    values |= {"parameters": {"x": {"min": 0.0, "max": 1.0}}, "training": {"budget": {"updates": 1}}}
    return Sweep(**values | keys)


def request(name="a", wait=0, exit_when_done=False, **about):
    agent = AgentInfo(id=name, name=name, **about)
    return LeaseRequest(agent=agent, token=secrets.token_hex(16), wait=wait, exit_when_done=exit_when_done)


def checkpoint(held, updates, data, resumable=True, is_result=False, **about):
    about |= {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    return Checkpoint(attempt=held.attempt, updates=updates, resumable=resumable, is_result=is_result, **about)


class Service:
    def __init__(self, folder, database):
        self.home, self.database, self._stack = Settings(home=folder), database, ExitStack()

    def __enter__(self):
        return self.restart()

    def __exit__(self, *exception):
        self._stack.close()

    def restart(self, lease_seconds=30, listen=None, resumes=True):
        self._stack.close()
        self.home.lease_seconds = lease_seconds
        self.server = self._stack.enter_context(Server(self.home, listen or Listen(port=0), self.database))
        if resumes:
            self.server.controller.resume_all()
        self._stack.enter_context(self.server.serving())
        self.url, self.operator, self.agent = self.server.address.url, OperatorClient(self.home), AgentClient(self.home)
        return self

    def submit(self, new=False, code=None, **keys):
        return self.operator.submit(Submission(sweep=sweep(**keys), new=new, code=code))

    def apply_action(self, action, **fields):
        return self.operator.apply_action(action, ActionRequest(**fields))

    def lease(self, name="a", **options):
        return self.agent.lease(request(name, **options)).assignment

    def report(self, token, report):
        decisions = self.agent.reports(token, [report])
        return PruneDecision(prune=decisions.pruned_at is not None, pause=decisions.pause)

    def complete(self, held, value=1.0, **fields):
        return self.agent.finish(held.token, Outcome(state="complete", value=value, **fields))

    def fail(self, held, cause="error", error="it broke"):
        return self.agent.finish(held.token, Outcome(state="failed", cause=cause, error=error)).trial

    def upload(self, held, updates, data, **kind):
        return self.agent.upload(held.token, checkpoint(held, updates, data, **kind), [data])

    def status(self, name=None):
        return self.operator.status(name)

    def trials(self, name=None):
        return self.operator.trials(name)

    def states(self):
        return [trial.state for trial in self.trials()]

    def study(self, name="s"):
        storage = optuna.storages.RDBStorage(self.database.with_password)
        try:
            return optuna.load_study(study_name=name, storage=storage).trials
        finally:
            storage.engine.dispose()
