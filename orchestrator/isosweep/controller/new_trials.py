"""Chooses what a free slot runs when no queued trial is waiting for it: a paused trial, or a new one."""

from collections.abc import Callable, Mapping

from isosweep.controller.decisions import RunSampler, Sample, StartNewTrial, StartQueuedTrial
from isosweep.controller.scheduled_sweep import ScheduledSweep, Timestamp
from isosweep.search import ladder
from isosweep.search.freeze_thaw import Ranking
from isosweep.search.samplers import Suggestion
from isosweep.storage.tables import StoredTrial


def choose_paused_or_new(
    sweep: ScheduledSweep,
    samples: Mapping[str, Sample],
    may_sample: bool,
    may_take: Callable[[StoredTrial], bool],
    now: Timestamp,
) -> StartQueuedTrial | StartNewTrial | RunSampler | None:
    """Return the next step for an agent. `samples` has the results of its request's `RunSampler` decisions so far."""
    if sweep.pausing is not None and (may_sample or sweep.index.paused):
        sample = samples.get(sweep.name)
        ranking = sample if isinstance(sample, Ranking) else sweep.pausing.current_ranking()
        if ranking is None:
            return RunSampler(sweep.name, sweep.pausing.prepare_ranking())
        paused, may_sample = sweep.pausing.choose(ranking, may_sample, may_take, now)
        if paused is not None:
            return StartQueuedTrial(sweep.name, paused)
        if not may_sample:
            return None
        return StartNewTrial(sweep.name, sweep.search.complete(ranking.new, sweep.index.sampled))
    if not may_sample:
        return None
    if sweep.spec.ladder:
        return _choose_on_ladder(sweep, samples)
    return _choose_by_method(sweep, samples, draw=sweep.index.sampled)


def _choose_on_ladder(sweep: ScheduledSweep, samples: Mapping[str, Sample]) -> StartNewTrial | RunSampler | None:
    rung = ladder.next_rung(sweep.spec, sweep.trials)
    if rung is None:
        return None
    if not ladder.is_chosen_by_model(sweep.spec, sweep.trials, rung):
        draw = sum(trial.budget == rung and not trial.is_extra for trial in sweep.trials)
        return _choose_by_method(sweep, samples, draw)
    sample = samples.get(sweep.name)
    if isinstance(sample, Suggestion) and sample.budget == rung:
        return StartNewTrial(sweep.name, sample)
    return RunSampler(sweep.name, ladder.prepare_sampler(sweep.spec, sweep.trials, rung))


def _choose_by_method(sweep: ScheduledSweep, samples: Mapping[str, Sample], draw: int) -> StartNewTrial | RunSampler:
    """Have the sweep's method suggest a trial. `draw` is the number of its grid cell or random point."""
    if sweep.name not in samples and (run_sampler := sweep.search.prepare_sampler()):
        return RunSampler(sweep.name, run_sampler)
    sample = samples.get(sweep.name)
    return StartNewTrial(sweep.name, sweep.search.complete(sample if isinstance(sample, Suggestion) else None, draw))
