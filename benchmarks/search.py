"""Measures how much data a search needs to complete a trial that is good enough, by replaying real results.

Each method samples continuous ranges, and a trial gets the curve of the table's nearest row. Every validation of every
trial is charged, also where another trial has had that row. Data is counted in whole trials.
"""

import argparse
import heapq
import math
from collections import Counter
from pathlib import Path

import numpy as np
from joblib import Memory, Parallel, delayed
from threadpoolctl import threadpool_limits

from search_methods import METHODS
from search_tables import tasks

MAX_DATA = 100
"""Every search is cut off after this many whole trials' data."""
START_SECONDS = 0.02
"""What starting or continuing a trial takes, where training a whole one takes 1."""


def replay(problem, method, workers):
    """Return the data that the method needs, or infinity if it is cut off."""
    validations_done = Counter()
    next_reports = []
    now = 0.0
    while validations_done.total() < MAX_DATA * problem.validations:
        while len(next_reports) < workers and (started := method.start()):
            number, params = started
            due = now + START_SECONDS + 1 / problem.validations
            heapq.heappush(next_reports, (due, number, problem.curve_of(params)))

        now, number, curve = heapq.heappop(next_reports)
        method.set_time(now)
        step = validations_done[number]
        validations_done[number] += 1
        if not math.isfinite(curve[step]):
            method.diverged(number)
            continue
        goes_on = method.report(number, step, curve[step])
        is_complete = step + 1 == problem.validations
        if is_complete and curve[step] <= problem.good_enough:
            return validations_done.total() / problem.validations
        if goes_on and not is_complete:
            heapq.heappush(next_reports, (now + 1 / problem.validations, number, curve))
    return math.inf


def data_needed(half, tables, task, method, workers, seed):
    """Replay one search. The seed crops the same window for every method."""
    problem = tasks(half, tables)[task](np.random.default_rng([seed, 1]))
    with threadpool_limits(1):
        return replay(problem, METHODS[method](problem, seed), workers)


def describe(needed):
    """Return the median, the 90th percentile and the number of searches that were cut off."""
    median, worst_tenth = np.quantile(needed, [0.5, 0.9], method="inverted_cdf")
    figures = [f">{MAX_DATA}" if math.isinf(figure) else f"{figure:.1f}" for figure in (median, worst_tenth)]
    return f"median {figures[0]:>5}  90th percentile {figures[1]:>5}  cut off {needed.count(math.inf)} of {len(needed)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="The folder of the public tables. Default: only our own.")
    parser.add_argument("--half", choices=["tune", "report"], default="report")
    parser.add_argument("--tasks", nargs="+", help="Default: all of that half.")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--syne-tune-seeds", type=int, default=5, help="It takes about a second for each trial.")
    parser.add_argument("--jobs", type=int, default=-1, help="How many searches to replay at once.")
    parser.add_argument("--cache", type=Path, help="Keep the peers' results in this folder, and use them again.")
    options = parser.parse_args()

    cached_data_needed = Memory(options.cache, verbose=0).cache(data_needed)
    for task in options.tasks or tasks(options.half, options.tables):
        for workers in options.workers:
            print(f"{task}, {workers} worker(s)")
            for method in options.methods:
                run = delayed(data_needed if method == "freeze_thaw" else cached_data_needed)
                seeds = range(options.syne_tune_seeds if method == "syne_tune" else options.seeds)
                searches = (run(options.half, options.tables, task, method, workers, seed) for seed in seeds)
                print(f"  {method:<12}{describe(Parallel(options.jobs)(searches))}", flush=True)


if __name__ == "__main__":
    main()
