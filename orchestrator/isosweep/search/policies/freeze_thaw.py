"""Decides which trial of a `freeze_thaw` sweep gets a slot, which is paused, and which is given up."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from isosweep.search.policies.base import Choice, Policy, Review, SlowStep
from isosweep.search.ranking import Prospect, Ranker, Ranking
from isosweep.search.state import SearchState, Timestamp
from isosweep.search.switch_cost import SwitchCost
from isosweep.storage.tables import Changes, StoredTrial

_MIN_CHANCE = 0.1
"""The chance of ending as the best below which a trial that is not ahead may be given up.

It is given up once no new trial is allowed, or if it could not go on after a pause.
"""
_ROUNDING = 1e-9


class _SpareData(NamedTuple):
    """Says what `limits.full_trials` allows once the leader's data is reserved."""

    affordable: set[int]
    """The numbers of the waiting trials that may train until their next review."""
    is_new_affordable: bool


class FreezeThawPolicy(Policy):
    """Weighs a ranking of the trials against the sweep's limits and the cost of a switch.

    The leader is the unfinished trial with the best predicted result, of those that `limits.full_trials` still allows
    to finish, unless a complete trial is better. No other trial may use the data that the leader needs.
    """

    def __init__(self, sweep: SearchState) -> None:
        super().__init__(sweep)
        self._ranker = Ranker(sweep.spec, sweep.shares)
        self._latest = Ranking(basis=None)
        self._reserved_for: int | None = None
        """The latest leader's number. It may finish even if other trials have overrun and used its data."""
        self._has_lost_a_trial = False
        """Whether a trial has paused with nothing to resume from."""
        self._has_restarted_a_trial = False
        """Whether a trial has turned out not to resume. The others run the same code."""
        self.switch_cost = SwitchCost()

    def observe(self, previous: StoredTrial | None, trial: StoredTrial, now: Timestamp | None) -> None:
        self._ranker.observe(previous, trial)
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

    def choose(self, may_take: Callable[[StoredTrial], bool], done: SlowStep[Ranking] | None, now: Timestamp) -> Choice:
        """Return the paused or the new trial that has the highest score, of those that the limits allow."""
        sweep = self._sweep
        if not sweep.index.paused and not sweep.wants_more_trials(now):
            return None
        ranking = done.result if done else self._current_ranking()
        if ranking is None:
            return self._prepare_ranking(running=sweep.index.in_training())
        allowed, is_new_allowed = self._allowed(ranking, now)
        best = max(filter(may_take, allowed.values()), key=lambda trial: ranking.prospect(trial).score, default=None)
        is_new_better = best is None or (ranking.new is not None and ranking.new_score >= ranking.prospect(best).score)
        if is_new_allowed and is_new_better:
            return sweep.search.complete(ranking.new, sweep.index.sampled)
        return best

    def is_review_due(self, trial: StoredTrial, now: Timestamp) -> bool:
        """Return whether a running trial's latest report is one after which it may lose its slot.

        Once the sweep is paused, is stopping or has reached its target, only `limits.full_trials` can take it away.
        """
        sweep = self._sweep
        if not self._may_hand_out_slots(now) and sweep.spec.limits.full_trials is None:
            return False
        if trial.was_queued_by_user or not sweep.shares.is_length_known:
            return False
        return self._remaining(trial) > 0 and sweep.shares.is_review(len(trial.curve))

    def prepare_review(self, trial: StoredTrial) -> SlowStep[Ranking]:
        """Return the step that ranks the trials as if this one had given up its slot."""
        return self._prepare_ranking(running=self._sweep.index.in_training() - {trial.number})

    def review(self, trial: StoredTrial, done: SlowStep[Ranking] | None, now: Timestamp) -> Review:
        """Decide whether a running trial keeps its slot. With no new ranking, only the limits can take it away."""
        if not self.is_review_due(trial, now):
            return "continue"
        if not self._may_hand_out_slots(now):
            gives_up_slot = self._lacks_data(trial, done.result if done else self._latest, now)
        elif done is None:
            gives_up_slot = trial.number not in self._allowed(self._latest, now, reviewed=trial)[0]
        else:
            gives_up_slot = self._should_pause(trial, done.result, now)
        if not gives_up_slot:
            return "continue"
        self.switch_cost.on_pause(trial.number, now.monotonic)
        return "pause" if self._may_pause(trial) else "prune"

    def must_wait(self, trial: StoredTrial, now: Timestamp) -> bool:
        """Return whether the trial is at a review, and `limits.full_trials` leaves it no data to go on with."""
        if self._sweep.spec.limits.full_trials is None or not self.is_review_due(trial, now):
            return False
        return self._may_pause(trial) and self._lacks_data(trial, self._latest, now)

    def finish(self, now: Timestamp) -> list[tuple[StoredTrial, Changes]] | SlowStep[Ranking]:
        """Prune the paused trials that will never go on.

        Those above `limits.paused_trials` lose their checkpoints. Those that are left when the sweep is over keep
        theirs, for `sweep launch --from`.
        """
        sweep = self._sweep
        if excess := self._over_the_limit():
            return [(trial, {"state": "pruned", "checkpoints": []}) for trial in excess]
        if not sweep.index.paused or sweep.index.in_training() or sweep.wants_more_trials(now):
            return []
        is_sweep_paused = sweep.stored.state == "paused"
        if is_sweep_paused or self._may_hand_out_slots(now):
            ranking = self._current_ranking()
            if ranking is None:
                return self._prepare_ranking(running=set())
            if is_sweep_paused or self._allowed(ranking, now)[0]:
                return []
        return [(trial, {"state": "pruned"}) for trial in sweep.index.paused.values()]

    def _current_ranking(self) -> Ranking | None:
        """Return the latest ranking, unless a trial has started, reported or ended since it was made."""
        is_current = self._latest.basis == self._ranker.basis(self._sweep.index.in_training())
        return self._latest if is_current else None

    def _prepare_ranking(self, running: set[int]) -> SlowStep[Ranking]:
        rank = self._ranker.prepare(self._sweep.trials, running)

        def rank_and_keep() -> Ranking:
            self._latest = rank()
            return self._latest

        return SlowStep(rank_and_keep)

    def _may_hand_out_slots(self, now: Timestamp) -> bool:
        return self._sweep.stored.state == "running" and self._sweep.limit_reached(now) != "metric.target"

    def _may_pause(self, trial: StoredTrial) -> bool:
        """Return whether a trial could go on after a pause."""
        return trial.no_pause is None and not self._has_restarted_a_trial

    def _should_pause(self, trial: StoredTrial, ranking: Ranking, now: Timestamp) -> bool:
        allowed, is_new_allowed = self._allowed(ranking, now, reviewed=trial)
        if trial.number not in allowed:
            return True
        saves_on_pausing = self._sweep.spec.saves_on_request and not self._has_lost_a_trial
        may_be_lost = not self._may_pause(trial) or not (saves_on_pausing or trial.can_resume)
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

    def _over_the_limit(self) -> list[StoredTrial]:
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
        self, ranking: Ranking, now: Timestamp, reviewed: StoredTrial | None = None
    ) -> tuple[dict[int, StoredTrial], bool]:
        """Return the paused or reviewed trials that the limits allow a slot, by number, and whether a new one is."""
        sweep = self._sweep
        if not self._may_hand_out_slots(now):
            return {}, False
        waiting = [*sweep.index.paused.values(), *([reviewed] if reviewed else [])]
        data = self._share_data(ranking, waiting, reviewed)
        limit = sweep.limit_reached(now)
        has_time = not sweep.time_limit_reached(now)
        allowed = {}
        for trial in waiting:
            is_wanted = limit is None or _may_win(ranking.prospect(trial))
            if trial.number == self._reserved_for or (has_time and is_wanted and trial.number in data.affordable):
                allowed[trial.number] = trial
        return allowed, data.is_new_affordable and sweep.wants_more_trials(now)

    def _lacks_data(self, trial: StoredTrial, ranking: Ranking, now: Timestamp) -> bool:
        """Return whether a running trial would use data that is the leader's, or that is past the limit."""
        may_paused_go_on = self._may_hand_out_slots(now) or self._sweep.stored.state == "paused"
        waiting = [*(self._sweep.index.paused.values() if may_paused_go_on else []), trial]
        data = self._share_data(ranking, waiting, reviewed=trial)
        return trial.number != self._reserved_for and trial.number not in data.affordable

    def _share_data(self, ranking: Ranking, waiting: list[StoredTrial], reviewed: StoredTrial | None) -> _SpareData:
        """Reserve the data that the leader needs, and return what the rest allows for the trials that wait."""
        sweep = self._sweep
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
        if not finishable and not self._has_leader_ended():  # A restart has forgotten the leader.
            finishable = waiting + training
        leader = self._leader(finishable, ranking)
        self._reserved_for = leader.number if leader else None
        spare_data = data_left - (needs[leader.number] if leader else 0) + _ROUNDING

        can_reach_review = {trial.number for trial in waiting if self._until_review(trial) <= spare_data}
        is_new_affordable = data_left + _ROUNDING >= 1 and sweep.shares.until_review(0) <= spare_data
        return _SpareData(affordable & can_reach_review, is_new_affordable)

    def _has_leader_ended(self) -> bool:
        """Return whether a trial has completed, or has failed after it had got further than any other."""
        furthest = max(self._sweep.trials, key=lambda trial: (len(trial.curve), trial.state != "failed"), default=None)
        return bool(self._sweep.index.counts["complete"]) or (furthest is not None and furthest.state == "failed")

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
