"""Measures how long `freeze_thaw` takes to decide in a sweep of 1,000 trials, beside `bayes` on the same sweep.

A decision is the choice for a free slot, or the review of a running trial. The curves are made up.
"""

import time
from statistics import median

import numpy as np
from threadpoolctl import threadpool_limits

from search_methods import METHODS
from search_tables import Problem, Range, random_params

TRIALS = 1000
PARAMETERS = 8
VALIDATIONS = 10
DECISIONS = 60
RANGES = {f"x{index}": Range(0, 1, is_log=False) for index in range(PARAMETERS)}


def curve_of(params):
    """Return a falling curve, whose height is a bowl in the parameters."""
    height = sum((value - 0.7) ** 2 for value in params.values())
    return [height + 1 / validation for validation in range(1, VALIDATIONS + 1)]


def decision_seconds(name):
    """Return the time of each decision, from the first after a restart, which has to fit the whole model."""
    method = METHODS[name](Problem(RANGES, VALIDATIONS, curve_of, good_enough=0), seed=0)
    rng = np.random.default_rng(0)
    for _ in range(TRIALS):
        params = random_params(RANGES, rng)
        method.replay.add_complete(params, curve_of(params))

    seconds = []

    def timed(decide, *arguments):
        started_at = time.perf_counter()
        method.set_time(started_at)
        answer = decide(*arguments)
        seconds.append(time.perf_counter() - started_at)
        return answer

    while len(seconds) < DECISIONS:
        number, params = timed(method.start)
        curve = curve_of(params)
        for step in range(len(method.replay.sweep.trials[number].curve), VALIDATIONS):
            if not timed(method.report, number, step, curve[step]):
                break
    return seconds


if __name__ == "__main__":
    with threadpool_limits(1):
        times = {name: decision_seconds(name) for name in ("freeze_thaw", "bayes")}
    for name, seconds in times.items():
        first, *later = seconds
        print(f"{name}: first {first:.3f} s; after it, median {median(later):.3f} s, slowest {max(later):.3f} s")
    print(f"our slowest over its slowest: {max(times['freeze_thaw']) / max(times['bayes']):.1f}")
