"""Runs a sweep through the product's scheduler alone, with no database, no process and a made-up clock."""

from isosweep.controller.scheduled_sweep import ScheduledSweep
from isosweep.controller.scheduler import Scheduler
from isosweep.protocol.agent_api import AgentInfo, Outcome, Report
from isosweep.protocol.records import Checkpoint
from isosweep.search.policies.base import SlowStep
from isosweep.search.samplers import Suggestion
from isosweep.search.state import Timestamp
from isosweep.storage.tables import StoredSweep, StoredTrial

AGENT = AgentInfo(id="a", name="a")


class Replay:
    """Carries out a scheduler's decisions in memory, as the controller does in its tables."""

    def __init__(self, spec):
        self.sweep = ScheduledSweep(StoredSweep(id=1, spec=spec, family=spec.name, fingerprint="", created_at=0))
        self.scheduler = Scheduler({spec.name: self.sweep}, grace_seconds=10)
        self.now = Timestamp(0, 0)

    def start(self, agent=AGENT):
        """Start the trial that the scheduler chooses, and return its number, or None if there is none."""
        decision = self.scheduler.next_trial(agent, {}, {}, [agent], self.now)
        if isinstance(decision.choice, SlowStep):
            decision.choice.run()
            decision = self.scheduler.next_trial(agent, {}, {decision.sweep: decision.choice}, [agent], self.now)
        choice = decision.choice
        if choice is None:
            return None
        trial = self._add(choice) if isinstance(choice, Suggestion) else choice
        self._store(trial, {"state": "running", "attempts": trial.attempts + 1})
        return trial.number

    def report(self, number, value):
        """Report a trial's next value, and return the verdict."""
        trial = self.sweep.trials[number]
        step = len(trial.curve)
        decision = self.scheduler.on_report(self.sweep, trial, Report(step=step, value=value, updates=step + 1))
        self._store(trial.with_report(value, decision.verdict), decision.changes)
        return decision.verdict

    def train(self, number, value, is_last):
        """Report a trial's next value, end its attempt if that is due, and return whether it trains on."""
        if self.report(number, value) == "prune":
            self.finish(number, Outcome(state="pruned", value=value))
        elif is_last:
            self.finish(number, Outcome(state="complete", value=value))
        elif self.is_told_to_pause(number):
            self.pause(number)
        return self.sweep.trials[number].state == "running"

    def is_told_to_pause(self, number):
        """Review a running trial after its latest report."""
        trial = self.sweep.trials[number]
        policy = self.sweep.policy
        if not policy.is_review_due(trial, self.now):
            return False
        step = policy.prepare_review(trial)
        step.run()
        return policy.review(trial, step, self.now) != "continue"

    def pause(self, number):
        """Save a trial's checkpoint, and end its attempt."""
        trial = self.sweep.trials[number]
        saved = Checkpoint(
            attempt=trial.attempts, updates=trial.updates, size=1, sha256="0" * 64, resumable=True, is_result=False
        )
        self._store(trial, self.scheduler.on_checkpoint(self.sweep, trial, saved, AGENT))
        self.finish(number, Outcome(state="paused"))
        self.prune_paused()

    def prune_paused(self):
        """End the paused trials that will never go on. Return the slow step that the policy needs first, if any."""
        while ended := self.sweep.policy.finish(self.now):
            if isinstance(ended, SlowStep):
                return ended
            for trial, changes in ended:
                self._store(trial, changes)
        return None

    def finish(self, number, outcome, agent=AGENT):
        """End a trial's attempt, and return the trial."""
        trial = self.sweep.trials[number]
        changes = self.scheduler.on_attempt_end(self.sweep, trial, outcome, agent, [agent], self.now)
        return self._store(trial, changes, ended_on=agent)

    def run(self, curve_of):
        """Yield each trial as it ends. `curve_of` gives the whole learning curve of a trial's parameters."""
        while (number := self.start()) is not None:
            state = "complete"
            for value in curve_of(self.sweep.trials[number].params):
                if self.report(number, value) == "prune":
                    state = "pruned"
                    break
            yield self.finish(number, Outcome(state=state, value=value))

    def add_complete(self, params, curve):
        """Add a trial that has been trained already."""
        trial = self._add(Suggestion(params, "random"))
        self._store(trial, {"state": "complete", "attempts": 1, "curve": curve, "value": curve[-1]})

    def _add(self, suggestion):
        number = len(self.sweep.trials)
        fields = vars(suggestion) | {"memo": suggestion.memo or None}
        return self._store(StoredTrial(id=number, number=number, run_id=str(number), state="queued", **fields), {})

    def _store(self, trial, changes, ended_on=None):
        trial = trial.model_copy(update=changes)
        self.scheduler.observe(self.sweep, trial, self.now, ended_on)
        return trial
