"""A state machine that plays the agents and the user of one sweep against the real scheduler.

Only `Controller` touches the scheduler. `SweepMachine` keeps its own account of what each trial has done, with which it
compares the stored records.
"""

import sys
from collections import Counter
from dataclasses import dataclass

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from isosweep.controller.scheduled_sweep import ScheduledSweep
from isosweep.controller.scheduler import Scheduler
from isosweep.protocol.agent_api import Outcome, Report
from isosweep.protocol.records import OPEN_STATES, Checkpoint
from isosweep.search.state import Timestamp
from support.replay import AGENT, Replay
from support.service import sweep

VALIDATIONS = 3
MAX_KILLS = 5
"""A trial is given up when it has lost its agent this many times with no checkpoint in between."""
MAX_ATTEMPTS_TO_FINISH = 50


class Controller(Replay):
    """Adds to a replay what a controller does about checkpoints, the sweep's state and restarts."""

    def __init__(self, spec):
        super().__init__(spec)
        self.records = {}
        """Each trial by number, as the tables would hold it."""

    @property
    def state(self):
        return self.sweep.stored.state

    def set_state(self, state):
        self.sweep.set_stored(self.sweep.stored.model_copy(update={"state": state}))

    def wait(self, seconds):
        self.now = Timestamp(self.now.monotonic + seconds, self.now.wall + seconds)

    def report_again(self, number, step):
        """Repeat a report, as a trial does that has resumed from before it, and return the verdict."""
        trial = self.records[number]
        report = Report(step=step, value=trial.curve[step], updates=step + 1)
        return self.scheduler.on_report(self.sweep, trial, report).verdict

    def save(self, number, updates):
        trial = self.records[number]
        checkpoint = Checkpoint(
            attempt=trial.attempts, updates=updates, size=1, sha256="0" * 64, resumable=True, is_result=True
        )
        self._store(trial, self.scheduler.on_checkpoint(self.sweep, trial, checkpoint, AGENT))

    def cancel(self, number):
        trial = self.records[number]
        self._store(trial, self.scheduler.on_cancel(trial))

    def tick(self):
        """Prune the paused trials that will never go on. If the search is over, queue its repeats or end the sweep."""
        while step := self.prune_paused():
            step.run()
        for repeat in self.scheduler.repeats_to_add(self.sweep, self.now):
            self._add(repeat)
        if ending := self.scheduler.end_sweep(self.sweep, self.now):
            self.set_state(ending["state"])

    def restart(self):
        """Forget all but the records."""
        self.sweep = ScheduledSweep(self.sweep.stored, list(self.records.values()))
        self.scheduler = Scheduler({self.sweep.name: self.sweep}, grace_seconds=10)

    def _store(self, trial, changes, ended_on=None):
        self.records[trial.number] = super()._store(trial, changes, ended_on)
        return self.records[trial.number]


@dataclass
class Attempt:
    """Holds what an agent knows of the trial that it runs."""

    number: int
    step: int
    """How many validations lie behind it."""
    ending: str | None = None
    """The state in which it ends when it next acts, once it has been told to stop or has trained to its end."""


SLOTS = st.integers(0, 3)
LOSSES = st.integers(0, 9)


def while_training(method):
    return precondition(lambda machine: machine.attempts)(method)


class SweepMachine(RuleBasedStateMachine):
    """Plays the agents and the user of one sweep. Every history ends with a healthy agent that finishes the sweep."""

    def __init__(self, search):
        super().__init__()
        training = {"budget": {"updates": VALIDATIONS}, "validations": VALIDATIONS}
        self.spec = sweep(**{"training": training} | search)
        self.controller = Controller(self.spec)
        self.records = self.controller.records
        self.attempts = []
        self.curves = {}
        """The values that each trial has reported, by its number. The next three are by number too."""
        self.verdicts = {}
        self.saved_steps = Counter()
        self.kills = Counter()
        self.endings = {}
        """The state and the value with which each trial was first seen to have ended."""

    # Agents

    @initialize(agents=st.integers(1, 4))
    def attach_agents(self, agents):
        for _ in range(agents):
            self.take_a_trial()

    @precondition(lambda machine: len(machine.attempts) < 4)
    @rule()
    def take_a_trial(self):
        before = dict(self.records)
        queued = [number for number, trial in before.items() if trial.state == "queued"]

        number = self.controller.start()

        if self.controller.state not in ("running", "stopping"):
            assert number is None, "a sweep that is paused or has ended starts nothing"
        elif queued:
            assert number == min(queued), "the oldest queued trial goes first"
        elif self.controller.state == "stopping":
            assert number is None, "a sweep that is stopping only finishes what it has begun"
        if number is not None:
            assert number not in before or before[number].state in ("queued", "paused")
            self.attempts.append(Attempt(number, step=self.saved_steps[number]))
        self.controller.tick()

    @while_training
    @rule(slot=SLOTS, loss=LOSSES)
    def report_or_end(self, slot, loss):
        self._advance(self._attempt_in(slot), loss)

    @while_training
    @rule(slot=SLOTS, loss=LOSSES)
    def train_until_told_to_stop_and_take_another(self, slot, loss):
        attempt = self._attempt_in(slot)
        while attempt in self.attempts:
            self._advance(attempt, loss)
        self.take_a_trial()

    @while_training
    @rule(loss=LOSSES)
    def let_all_agents_finish_their_attempts(self, loss):
        while self.attempts:
            self._advance(self.attempts[0], loss)

    @while_training
    @rule(slot=SLOTS)
    def save(self, slot):
        self._save(self._attempt_in(slot))

    @while_training
    @rule(slot=SLOTS, cause=st.sampled_from(["error", "diverged"]))
    def fail(self, slot, cause):
        trial = self._end(self._attempt_in(slot), Outcome(state="failed", cause=cause))
        assert trial.state == "failed"

    @while_training
    @rule(slot=SLOTS)
    def hand_back(self, slot):
        trial = self._end(self._attempt_in(slot), Outcome(state="released"))
        assert trial.state == "queued" or self._waits_for_data(trial)

    @while_training
    @rule(slot=SLOTS, loss=LOSSES)
    def lose_an_agent_before_its_trial_can_stop(self, slot, loss):
        attempt = self._attempt_in(slot)
        while attempt.ending is None:
            self._report(attempt, loss)
        self._lose(attempt)

    @while_training
    @rule(slot=SLOTS, loss=LOSSES, saves=st.lists(st.booleans(), min_size=1, max_size=MAX_KILLS + 1))
    def lose_agents_in_a_row(self, slot, loss, saves):
        """Lose an agent for each of `saves`, which says whether its trial first reports and saves."""
        attempt = self._attempt_in(slot)
        for makes_progress in saves:
            if makes_progress and attempt.ending is None:
                self._report(attempt, loss)
                self._save(attempt)
            self._lose(attempt)
            self.take_a_trial()
            if not self.attempts:
                return
            attempt = self.attempts[-1]

    # The user and the controller

    @precondition(lambda machine: machine.controller.state in ("running", "paused"))
    @rule()
    def pause_or_resume_the_sweep(self):
        self.controller.set_state("paused" if self.controller.state == "running" else "running")
        self.controller.tick()

    @precondition(lambda machine: machine.controller.state in ("running", "paused") and len(machine.endings) >= 2)
    @rule()
    def stop_the_sweep(self):
        self.controller.set_state("stopping")
        for trial in self._trials_in("queued"):
            if trial.attempts == 0:
                self.controller.cancel(trial.number)
        self.controller.tick()

    @rule()
    def restart_from_the_records(self):
        self.controller.restart()
        self.controller.tick()

    # What must always hold

    @invariant()
    def each_running_trial_is_held_by_one_agent(self):
        held = sorted(attempt.number for attempt in self.attempts)
        assert held == [trial.number for trial in self._trials_in("running")]

    @invariant()
    def no_trial_or_report_is_lost(self):
        assert list(self.records) == list(range(len(self.records)))
        for number, trial in self.records.items():
            assert trial.curve == self.curves.get(number, [])
        if self.controller.state not in OPEN_STATES:
            assert not self._trials_in("queued", "running", "paused")

    @invariant()
    def a_waiting_trial_goes_on_from_its_last_checkpoint(self):
        for trial in self._trials_in("queued", "paused"):
            newest = max((checkpoint.updates for checkpoint in trial.checkpoints), default=0)
            assert trial.updates == newest == self.saved_steps[trial.number]

    @invariant()
    def an_ended_trial_stays_as_it_is_and_has_its_last_value(self):
        for number, trial in self.records.items():
            if trial.has_ended or number in self.endings:
                assert self.endings.setdefault(number, (trial.state, trial.value)) == (trial.state, trial.value)
        for trial in self._trials_in("complete", "pruned"):
            assert trial.value == self.curves[trial.number][-1]

    @invariant()
    def no_trial_is_run_twice(self):
        settings = [(sorted(trial.params.items()), trial.budget, trial.seed) for trial in self.records.values()]
        assert all(settings.count(one) == 1 for one in settings)

    @invariant()
    def the_limits_are_kept(self):
        limits = self.spec.limits
        assert len(self._sampled()) <= self.spec.run_cap
        assert len(self._trials_in("paused")) <= limits.paused_trials
        if limits.full_trials is not None:
            assert sum(map(len, self.curves.values())) <= limits.full_trials * VALIDATIONS

    def teardown(self):
        """Check that the sweep can finish, and that it has then done all that it was asked to."""
        if sys.exception() is not None:  # A second failure would only hide the first.
            return
        if self.controller.state == "paused":
            self.pause_or_resume_the_sweep()
        for _ in range(MAX_ATTEMPTS_TO_FINISH):
            if not self.attempts:
                self.take_a_trial()
            if not self.attempts:
                break
            self.train_until_told_to_stop_and_take_another(slot=0, loss=5)

        assert self.controller.state not in OPEN_STATES
        self.no_trial_or_report_is_lost()
        self.no_trial_is_run_twice()
        self.an_ended_trial_stays_as_it_is_and_has_its_last_value()
        self.the_limits_are_kept()
        if self.controller.state == "finished" and self.spec.limits.full_trials is None:
            assert len(self._sampled()) == self.spec.run_cap
        if self.controller.state == "finished" and self.spec.pauses_trials and not self._trials_in("failed"):
            assert self._trials_in("complete"), "the leader is trained to its end"

    def _attempt_in(self, slot):
        return self.attempts[slot % len(self.attempts)]

    def _trials_in(self, *states):
        return [trial for trial in self.records.values() if trial.state in states]

    def _sampled(self):
        return [trial for trial in self.records.values() if trial.repeat_of is None]

    def _advance(self, attempt, loss):
        """Do what a trial's process would do next."""
        if attempt.ending is None:
            self._report(attempt, loss)
            return
        if attempt.ending == "paused":
            self._save(attempt)
        value = self.curves[attempt.number][attempt.step - 1]
        trial = self._end(attempt, Outcome(state=attempt.ending, value=value))
        assert trial.state == attempt.ending

    def _report(self, attempt, loss):
        number, step = attempt.number, attempt.step
        curve = self.curves.setdefault(number, [])
        self.controller.wait(60)
        if step < len(curve):
            verdict = self.controller.report_again(number, step)
            assert verdict == self.verdicts[number, step]
        else:
            curve.append(loss + 1 / (step + 1))
            verdict = self.verdicts[number, step] = self.controller.report(number, curve[-1])
        attempt.step += 1

        has_caught_up = attempt.step == len(curve)
        if verdict == "prune":
            assert attempt.step < VALIDATIONS, "a trial that has spent its budget is complete"
            attempt.ending = "pruned"
        elif attempt.step == VALIDATIONS:
            attempt.ending = "complete"
        elif has_caught_up and self.controller.is_told_to_pause(number):
            attempt.ending = "paused"

    def _save(self, attempt):
        """Save a checkpoint if there is something new in it, unless the trial is about to end for good."""
        if attempt.step > self.saved_steps[attempt.number] and attempt.ending in (None, "paused"):
            self.controller.save(attempt.number, updates=attempt.step)
            self.saved_steps[attempt.number] = attempt.step
            self.kills[attempt.number] = 0

    def _lose(self, attempt):
        self.kills[attempt.number] += 1
        trial = self._end(attempt, Outcome(state="failed", cause="killed"))
        if self._waits_for_data(trial):
            self.kills[attempt.number] -= 1
        else:
            assert trial.state == ("queued" if self.kills[attempt.number] < MAX_KILLS else "failed")

    def _waits_for_data(self, trial):
        """Return whether an interrupted trial has been paused, which only a limit on data may bring about."""
        return trial.state == "paused" and self.spec.limits.full_trials is not None and self.saved_steps[trial.number]

    def _end(self, attempt, outcome):
        self.attempts.remove(attempt)
        trial = self.controller.finish(attempt.number, outcome)
        self.controller.tick()
        return trial
