"""Hides each model's longest budget in StepLaw's dense table, and scores `sweep recommend --budget` on it.

Run it as `python benchmarks/budget_advice.py dense_lr_bs_loss.csv`. The table is from Li and others, arXiv 2503.04715.
"""

import argparse
import csv
import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from isosweep.analysis.budget_trend import recommend_for_budget
from isosweep.analysis.params import BatchAndLrParams
from isosweep.protocol.records import TrialWithCurve
from isosweep.sweepfile.schema import Sweep

RUNS = 48
WINDOW = {"bs": 16, "lr": 16}
"""The ratio of the largest to the smallest value in a window."""
MAX_SHIFT = 2
"""A window's centre is up to this many times above or below that of the grids."""
SWEEP = Sweep(
    name="steplaw",
    program="train.py",
    method="random",
    metric={"name": "loss"},
    parameters={name: {"min": 1e-9, "max": 1e12} for name in ("bs", "lr", "tokens")},
)
PARAMS = BatchAndLrParams.find(SWEEP, budget_name="tokens")


def read_models(file):
    """Return each model's runs, by its size."""
    models = defaultdict(list)
    with file.open(newline="") as table:
        for row in csv.DictReader(table):
            run = {"bs": int(float(row["bs"])), "lr": float(row["lr"]), "tokens": float(row["D"])}
            models[float(row["N"])].append(run | {"loss": float(row["smooth loss"])})
    return models


def sample_window(runs, rng):
    """Return `RUNS` runs from a window that is shifted at random."""
    for name, width in WINDOW.items():
        logarithms = [math.log(run[name]) for run in runs]
        centre = (min(logarithms) + max(logarithms)) / 2 + rng.uniform(-1, 1) * math.log(MAX_SHIFT)
        runs = [run for run in runs if abs(math.log(run[name]) - centre) <= math.log(width) / 2]
    return [runs[index] for index in rng.permutation(len(runs))[:RUNS]]


def regret(hidden, batch, lr):
    """Return by what share the hidden run that is nearest to these settings is worse than the best."""
    nearest = min(hidden, key=lambda run: math.hypot(math.log(run["bs"] / batch), math.log(run["lr"] / lr)))
    return nearest["loss"] / min(run["loss"] for run in hidden) - 1


def score(runs, rng):
    """Return the advice's regret, the short winner's, and whether each interval holds the hidden grid's best."""
    longest = max(run["tokens"] for run in runs)
    hidden = [run for run in runs if run["tokens"] == longest]
    sampled = sample_window([run for run in runs if run["tokens"] < longest], rng)
    trials = []
    for number, run in enumerate(sampled):
        params = {name: run[name] for name in SWEEP.parameters}
        trials.append(TrialWithCurve(number=number, state="complete", params=params, value=run["loss"], curve=[]))
    advice = recommend_for_budget(PARAMS, trials, longest)
    if advice.cannot_tell:
        return None
    winner = min(sampled, key=lambda run: run["loss"])
    best = min(hidden, key=lambda run: run["loss"])
    return (
        regret(hidden, advice.batch, advice.lr),
        regret(hidden, winner["bs"], winner["lr"]),
        advice.batch_interval[0] <= best["bs"] <= advice.batch_interval[1],
        advice.lr_interval[0] <= best["lr"] <= advice.lr_interval[1],
    )


def print_scores(title, scores):
    advice, winner, batch_held, lr_held = np.array(scores, float).T
    print(
        f"{title}: median regret {np.median(advice):.3%} against the short winner's {np.median(winner):.3%}; "
        f"better in {np.mean(advice < winner):.0%}, equal in {np.mean(advice == winner):.0%}; "
        f"the intervals held the best batch in {batch_held.mean():.0%}, and the best rate in {lr_held.mean():.0%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--windows", type=int, default=25, help="How many for each model.")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    everything = []
    for size, runs in sorted(read_models(arguments.table).items()):
        scores = [score(runs, rng) for _ in range(arguments.windows)]
        answered = [found for found in scores if found is not None]
        title = f"{size / 1e6:.0f}M parameters, {len(answered)} of {len(scores)} windows answered"
        if answered:
            print_scores(title, answered)
        else:
            print(title)
        everything += answered
    print_scores("All", everything)


if __name__ == "__main__":
    main()
