"""Measures how much data a search needs to come within 1% of a table's best, by replaying real learning curves.

Each method samples the continuous ranges, one trial at a time, and gets the curve of the nearest cell. Data is counted
in whole trials, up to the first complete trial that is good enough. Ratios are medians over the seeds.
Our defaults are the search of the shipped sweep files. A search that has not got there after 400 trials is cut off.
"""

import argparse
import csv
import math
import statistics
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import optuna
from ruamel.yaml import YAML

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from isosweep.sweepfile.schema import Sweep
from support.replay import Replay

SEEDS = 50
MAX_TRIALS = 400
PARAMETER_NAMES = ("notional_batch", "lr")
SHIPPED_SWEEP = YAML(typ="safe").load(Path(__file__).parents[1] / "sweeps" / "hubert.yaml")
DEFAULT_SEARCH = {key: SHIPPED_SWEEP[key] for key in ("method", "early_terminate")}


class Table:
    """Holds a learning curve for each cell of a grid of batches and learning rates, from tables/NAME.csv."""

    def __init__(self, name):
        with (Path(__file__).with_name("tables") / f"{name}.csv").open() as file:
            _heading, *rows = csv.reader(file)
        self.curves = {}
        for row in rows:
            batch, lr, *curve = map(float, row)
            self.curves[batch, lr] = curve
        self.batches = sorted({batch for batch, _ in self.curves})
        self.rates = sorted({lr for _, lr in self.curves})
        self.validations = len(rows[0]) - 2
        self.good_enough = 1.01 * min(curve[-1] for curve in self.curves.values())
        self.ranges = dict(zip(PARAMETER_NAMES, (search_range(self.batches), search_range(self.rates)), strict=True))

    def nearest_cell(self, params):
        """Return the batch and the rate that are nearest to a trial's, on a logarithmic scale."""
        batch = min(self.batches, key=lambda value: abs(math.log(value / params["notional_batch"])))
        lr = min(self.rates, key=lambda value: abs(math.log(value / params["lr"])))
        return batch, lr


def search_range(values):
    """Return the range that reaches half a step beyond both ends, so that every cell is as likely as any other."""
    half_step = (values[-1] / values[0]) ** (0.5 / (len(values) - 1))
    return values[0] / half_step, values[-1] * half_step


def run_isosweep(table, seed, search_keys):
    """Yield each trial's cell and its number of validations, under the search that these sweep-file keys describe."""
    parameters = {
        name: {"distribution": "log_uniform_values", "min": low, "max": high}
        for name, (low, high) in table.ranges.items()
    }
    training = {"budget": {"updates": table.validations}, "validations": table.validations}
    sweep = Sweep(
        name="s", recipe="m:f", metric={"name": "v"}, parameters=parameters, seed=seed, training=training, **search_keys
    )
    trials = Replay(sweep).run(lambda params: table.curves[table.nearest_cell(params)])
    for trial in islice(trials, MAX_TRIALS):
        yield table.nearest_cell(trial.params), len(trial.curve)


def run_optuna(table, seed, sampler_class, pruner=None):
    """Yield each trial's cell and its number of validations, under plain Optuna."""
    study = optuna.create_study(sampler=sampler_class(seed=seed), pruner=pruner)
    for _ in range(MAX_TRIALS):
        trial = study.ask()
        params = {name: trial.suggest_float(name, low, high, log=True) for name, (low, high) in table.ranges.items()}
        cell = table.nearest_cell(params)
        for validations, value in enumerate(table.curves[cell], 1):
            trial.report(value, validations - 1)
            if validations < table.validations and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, value)
        yield cell, validations


def data_needed(table, trials):
    """Return the data spent, in whole trials, until one that is good enough has completed."""
    spent = 0
    for cell, validations in trials:
        spent += validations / table.validations
        if validations == table.validations and table.curves[cell][-1] <= table.good_enough:
            break
    return spent


def data_needed_by_seed(table, run_search, *arguments):
    return [data_needed(table, run_search(table, seed, *arguments)) for seed in range(SEEDS)]


def describe_wrong_prunings(table, search_keys):
    """Say, for each third of the batches, how many of the trials that would have been the best so far were pruned."""
    would_lead = Counter()
    pruned = Counter()
    for seed in range(SEEDS):
        best = math.inf
        for (batch, lr), validations in islice(run_isosweep(table, seed, search_keys), 30):
            final_value = table.curves[batch, lr][-1]
            if final_value < best:
                third = 3 * table.batches.index(batch) // len(table.batches)
                would_lead[third] += 1
                if validations < table.validations:
                    pruned[third] += 1
                else:
                    best = final_value
    sizes = ("small", "middling", "large")
    return ", ".join(f"{size} {pruned[third]} of {would_lead[third]}" for third, size in enumerate(sizes))


def compare_pruning_rules(table):
    """Print the data that TPE needs with no pruning, and with each of four Hyperband rules."""
    rules = [{"min_iter": min_iter, "eta": eta} for min_iter in (1, 2) for eta in (2, 3)]
    for rule in (None, *rules):
        early_terminate = {"type": "hyperband", **rule} if rule else None
        needed = data_needed_by_seed(table, run_isosweep, {"method": "bayes", "early_terminate": early_terminate})
        print(f"{rule or 'no pruning'}: {statistics.median(needed):.1f}")


def compare_with_optuna(name):
    """Print the data that our default search needs on a table, beside a random search and Optuna's defaults."""
    table = Table(name)
    good_cells = sum(curve[-1] <= table.good_enough for curve in table.curves.values())
    needed = data_needed_by_seed(table, run_isosweep, DEFAULT_SEARCH)
    median = statistics.median(needed)
    print(f"{name}: {good_cells} of {len(table.curves)} cells will do. Ours needs {median:.1f} trials' data")

    baselines = {
        "random": (optuna.samplers.RandomSampler, optuna.pruners.NopPruner()),
        "Optuna's defaults": (optuna.samplers.TPESampler, None),
    }
    for baseline, (sampler_class, pruner) in baselines.items():
        baseline_needed = data_needed_by_seed(table, run_optuna, sampler_class, pruner)
        ratio = statistics.median(ours / other for ours, other in zip(needed, baseline_needed, strict=True))
        print(f"  {baseline}: {statistics.median(baseline_needed):.1f}; ours is {ratio:.2f} of that")

    print(f"  pruned although it would have led, by batch: {describe_wrong_prunings(table, DEFAULT_SEARCH)}")
    under_random = describe_wrong_prunings(table, DEFAULT_SEARCH | {"method": "random"})
    print(f"  the same under random sampling, which tries more large batches: {under_random}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["seq2seq", "hubert"])
    parser.add_argument("--choose", action="store_true", help="Compare pruning rules on the first table instead.")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if options.choose:
        compare_pruning_rules(Table(options.tables[0]))
    else:
        for name in options.tables:
            compare_with_optuna(name)


if __name__ == "__main__":
    main()
