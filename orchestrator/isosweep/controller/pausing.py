"""Decides which trial of a `freeze_thaw` sweep gets a slot, which is paused, and which is given up."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from isosweep.controller.switch_cost import SwitchCost
from isosweep.search.freeze_thaw import FreezeThaw, Prospect, Ranking
from isosweep.storage.tables import StoredTrial

if TYPE_CHECKING:
    from isosweep.controller.scheduled_sweep import ScheduledSweep, Timestamp

_MIN_CHANCE = 0.1
"""With a lower chance of ending as the best, a trial may be given up unless it is ahead.

That happens once no new trial is allowed, or if it could not go on after a pause.
"""
_ROUNDING = 1e-9


class Pausing:
    """Weighs a ranking of the trials against the sweep's limits and the cost of a switch.

    The leader is the unfinished trial with the best predicted result, of those that `limits.full_trials` still allows
    to finish, unless a complete trial is better. No other trial may use the data that the leader needs.
    """

    def __init__(self, sweep: ScheduledSweep) -> None:
        self._sweep = sweep
        self._search = FreezeThaw(sweep.spec, sweep.shares)
        self._latest = Ranking(basis=None)
        self._reserved_for: int | None = None
        """The latest leader's number. It may finish even if other trials have overrun and used its data."""
        self._has_lost_a_trial = False
        """Whether a trial has paused with nothing to resume from."""
        self._has_restarted_a_trial = False
        """Whether a trial has turned out not to resume. The others run the same code."""
        self.switch_cost = SwitchCost()

    def observe(self, previous: StoredTrial | None, trial: StoredTrial, now: Timestamp | None) -> None:
        """Take in a trial's latest state. `now` is None if that is no news, but is being read from the tables."""
        self._search.observe(trial)
        self._has_restarted_a_trial |= trial.no_pause == "restarted" and not trial.has_only_run_elsewhere
        if now is None or previous is None:
            return
        shares = self._sweep.shares
        reports = len(trial.curve)
        if previous.state == "running" and trial.state == "pruned":
            self._has_lost_a_trial = True
        if trial.state != "running":
            self.switch_cost.on_end(trial.number, now.monotonic)
        elif previous.state != "running":
            # An attempt that was killed may have to repeat some work, which is no cost of a switch.
            if shares.is_length_known and (previous.state == "paused" or not previous.attempts):
                self.switch_cost.on_start(trial.number, shares.after(reports), now.monotonic)
        elif reports > len(previous.curve) and shares.is_review(reports):
            self.switch_cost.on_report(trial.number, shares.after(reports), now.monotonic)

    # Rankings

    def current_ranking(self) -> Ranking | None:
        """Return the latest ranking, unless a trial has started, reported or ended since it was made."""
        is_current = self._latest.basis == self._search.basis(self._sweep.index.in_training())
        return self._latest if is_current else None

    def prepare_ranking(self, reviewed: StoredTrial | None = None) -> Callable[[], Ranking]:
        """Return the slow function that ranks the trials, as if the `reviewed` one had given up its slot."""
        running = self._sweep.index.in_training() - ({reviewed.number} if reviewed else set())
        rank = self._search.prepare(running)

        def rank_and_keep() -> Ranking:
            self._latest = rank()
            return self._latest

        return rank_and_keep

    # Decisions

    def may_pause(self, trial: StoredTrial) -> bool:
        """Return whether a trial could go on after a pause. If not, giving up its slot prunes it."""
        return trial.no_pause is None and not self._has_restarted_a_trial

    def is_review_due(self, trial: StoredTrial, now: Timestamp) -> bool:
        """Return whether a running trial's latest report is one after which it may lose its slot.

        Running trials finish once the sweep is paused, is stopping or has reached its target, as under any method.
        """
        sweep = self._sweep
        if sweep.stored.state != "running" or sweep.limit_reached(now) == "metric.target":
            return False
        if trial.was_queued_by_user or not sweep.shares.is_length_known or self._remaining(trial) <= 0:
            return False
        return sweep.shares.is_review(len(trial.curve))

    def review(self, trial: StoredTrial, ranking: Ranking | None, may_sample: bool, now: Timestamp) -> bool:
        """Return whether a running trial gives up its slot. With no ranking, only the limits can make it."""
        if not self.is_review_due(trial, now):
            return False
        if ranking is None:
            should_pause = trial.number not in self._allowed(self._latest, may_sample, now, reviewed=trial)[0]
        else:
            should_pause = self._should_pause(trial, ranking, may_sample, now)
        if should_pause:
            self.switch_cost.on_pause(trial.number, now.monotonic)
        return should_pause

    def _should_pause(self, trial: StoredTrial, ranking: Ranking, may_sample: bool, now: Timestamp) -> bool:
        allowed, is_new_allowed = self._allowed(ranking, may_sample, now, reviewed=trial)
        if trial.number not in allowed:
            return True
        saves_on_pausing = self._sweep.spec.saves_on_request and not self._has_lost_a_trial
        may_be_lost = not self.may_pause(trial) or not (saves_on_pausing or trial.can_resume)
        if may_be_lost and _may_win(ranking.prospect(trial)):
            return False
        cost = self.switch_cost.share
        if cost is None or self._remaining(trial) <= cost:
            return False
        del allowed[trial.number]
        rival_scores = [ranking.prospect(rival).score for rival in allowed.values()]
        if is_new_allowed and ranking.new is not None:
            rival_scores.append(ranking.new_score)
        if not rival_scores:
            return False
        until_review = self._sweep.shares.until_review(len(trial.curve))
        share_left_to_train = until_review / (until_review + cost)
        return max(rival_scores) * share_left_to_train >= ranking.prospect(trial).score

    def choose(
        self, ranking: Ranking, may_sample: bool, may_take: Callable[[StoredTrial], bool], now: Timestamp
    ) -> tuple[StoredTrial | None, bool]:
        """Return the paused trial for a free slot, if any, and otherwise whether a new trial gets the slot."""
        allowed, is_new_allowed = self._allowed(ranking, may_sample, now)
        best = max(filter(may_take, allowed.values()), key=lambda trial: ranking.prospect(trial).score, default=None)
        if best is None:
            return None, is_new_allowed
        if is_new_allowed and ranking.new is not None and ranking.new_score >= ranking.prospect(best).score:
            return None, True
        return best, False

    def may_continue_any(self, now: Timestamp) -> bool:
        """Return whether some paused trial may yet go on, in a sweep that samples no more.

        Without a current ranking that cannot be ruled out.
        """
        sweep = self._sweep
        if not sweep.index.paused or sweep.stored.state == "stopping" or sweep.limit_reached(now) == "metric.target":
            return False
        ranking = self.current_ranking()
        return ranking is None or bool(self._allowed(ranking, may_sample=False, now=now)[0])

    def over_the_limit(self) -> list[StoredTrial]:
        """Return the least promising paused trials, as many as there are above `limits.paused_trials`."""
        paused = self._sweep.index.paused.values()
        excess = len(paused) - self._sweep.spec.limits.paused_trials
        if excess <= 0:
            return []
        leader = self._leader(paused, self._latest)
        others = [trial for trial in paused if trial is not leader]
        prospect = self._latest.prospect
        others.sort(key=lambda trial: (prospect(trial).score, -prospect(trial).loss, len(trial.curve)))
        return others[:excess]

    def _allowed(
        self, ranking: Ranking, may_sample: bool, now: Timestamp, reviewed: StoredTrial | None = None
    ) -> tuple[dict[int, StoredTrial], bool]:
        """Return the paused or reviewed trials that the limits allow a slot, by number, and whether a new one is."""
        sweep = self._sweep
        limit = sweep.limit_reached(now)
        if sweep.stored.state != "running" or limit == "metric.target":
            return {}, False
        waiting = [*sweep.index.paused.values(), *([reviewed] if reviewed else [])]
        training = [sweep.trials[number] for number in sweep.index.in_training()]
        training = [trial for trial in training if reviewed is None or trial.number != reviewed.number]
        training = [trial for trial in training if not trial.was_queued_by_user]

        data_left = sweep.data_left()
        if reviewed is not None:
            data_left += self._until_review(reviewed)
        # A trial in training has been granted its data until its next review.
        needs = {trial.number: self._remaining(trial) - self._until_review(trial) for trial in training}
        needs |= {trial.number: self._remaining(trial) for trial in waiting}
        affordable = {number for number, need in needs.items() if need <= data_left + _ROUNDING}
        finishable = [trial for trial in waiting + training if trial.number in {*affordable, self._reserved_for}]
        if not finishable and not sweep.index.counts["complete"]:  # A restart has forgotten the leader.
            finishable = waiting + training
        leader = self._leader(finishable, ranking)
        self._reserved_for = leader.number if leader else None
        spare_data = data_left - (needs[leader.number] if leader else 0) + _ROUNDING

        has_time = not sweep.time_limit_reached(now)
        allowed = {}
        for trial in waiting:
            is_affordable = trial.number in affordable and self._until_review(trial) <= spare_data
            is_wanted = limit is None or _may_win(ranking.prospect(trial))
            if trial is leader or (has_time and is_affordable and is_wanted):
                allowed[trial.number] = trial
        return allowed, may_sample and data_left + _ROUNDING >= 1 and sweep.shares.until_review(0) <= spare_data

    def _leader(self, trials: Iterable[StoredTrial], ranking: Ranking) -> StoredTrial | None:
        reported = [trial for trial in trials if trial.curve]
        best = min(reported, key=lambda trial: (ranking.prospect(trial).loss, -len(trial.curve)), default=None)
        if best is None or ranking.prospect(best).loss > ranking.best_complete_loss:
            return None
        return best

    def _remaining(self, trial: StoredTrial) -> float:
        return 1 - self._sweep.shares.seen_by(trial)

    def _until_review(self, trial: StoredTrial) -> float:
        return self._sweep.shares.until_review(len(trial.curve))


def _may_win(prospect: Prospect) -> bool:
    return prospect.is_ahead or prospect.chance >= _MIN_CHANCE
