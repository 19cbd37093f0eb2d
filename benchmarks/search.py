"""How much data a search needs to come within 1% of a table's best, replaying real learning curves.

Each method samples the continuous ranges, one trial at a time, and gets the curve of the nearest cell. Data is counted
in whole trials, up to the first complete trial that is good enough. Ratios are medians over the seeds.
Our defaults are the search of the shipped sweep files. A search that has not got there after 400 trials is cut off.
"""

import argparse
import csv
import math
import statistics
from collections import Counter
from pathlib import Path

import optuna
from ruamel.yaml import YAML

from isosweep.search.samplers import Search
from isosweep.search.study import Space
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.schema import Sweep

SEEDS, MOST_TRIALS, NAMES = 50, 400, ("notional_batch", "lr")
SHIPPED = YAML(typ="safe").load(Path(__file__).parents[1] / "sweeps" / "hubert.yaml")
DEFAULTS = {key: SHIPPED[key] for key in ("method", "early_terminate")}


class Table:
    def __init__(self, name):
        with (Path(__file__).with_name("tables") / f"{name}.csv").open() as file:
            rows = [[*map(float, row)] for row in list(csv.reader(file))[1:]]
        self.curves = {(row[0], row[1]): row[2:] for row in rows}
        self.axes = [sorted({cell[side] for cell in self.curves}) for side in (0, 1)]
        self.length, self.goal = len(rows[0]) - 2, 1.01 * min(row[-1] for row in rows)
        # Half a step beyond the ends, so that every cell is as likely as any other.
        halves = [(axis[-1] / axis[0]) ** (0.5 / (len(axis) - 1)) for axis in self.axes]
        self.ranges = {n: (a[0] / h, a[-1] * h) for n, a, h in zip(NAMES, self.axes, halves, strict=True)}

    def cell(self, params):
        near = zip(NAMES, self.axes, strict=True)
        return tuple(min(axis, key=lambda value: abs(math.log(value / params[name]))) for name, axis in near)


def ours(table, seed, keys):
    """Each trial's cell, and for how many validations it trained."""
    parameters = {n: {"distribution": "log_uniform_values", "min": a, "max": b} for n, (a, b) in table.ranges.items()}
    fixed = {"name": "s", "recipe": "m:f", "metric": {"name": "v"}, "parameters": parameters, "seed": seed}
    sweep = Sweep(**fixed, **keys, training={"budget": {"updates": table.length}, "validations": table.length})
    search = Search(sweep, Space(sweep))
    for number in range(MOST_TRIALS):
        params = search.suggest(number).params
        trial = StoredTrial.model_construct(number=number, state="running", params=params, curve=[])
        for trial.value in table.curves[table.cell(params)]:
            trial.curve = [*trial.curve, trial.value]
            search.observe(trial)
            if search.judge(number)[0]:
                break
        trial.state = "complete" if len(trial.curve) == table.length else "pruned"
        search.observe(trial)
        yield table.cell(params), len(trial.curve)


def optunas(table, seed, sampler, pruner=None):
    study = optuna.create_study(sampler=sampler(seed=seed), pruner=pruner)
    for _ in range(MOST_TRIALS):
        trial = study.ask()
        cell = table.cell({name: trial.suggest_float(name, *ends, log=True) for name, ends in table.ranges.items()})
        for step, value in enumerate(table.curves[cell], 1):
            trial.report(value, step - 1)
            if step < table.length and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, value)
        yield cell, step


def data_needed(table, trials):
    spent = 0
    for cell, steps in trials:
        spent += steps / table.length
        if steps == table.length and table.curves[cell][-1] <= table.goal:
            break
    return spent


def unjust_prunings(table, keys):
    """By third of the batches: how many trials would have ended as the best so far, and how many were pruned."""
    leaders, pruned = Counter(), Counter()
    for seed in range(SEEDS):
        best = math.inf
        for _, (cell, steps) in zip(range(30), ours(table, seed, keys), strict=False):
            if (final := table.curves[cell][-1]) < best:
                third = 3 * table.axes[0].index(cell[0]) // len(table.axes[0])
                leaders[third] += 1
                pruned[third] += steps < table.length
                best = final if steps == table.length else best
    return ", ".join(f"{size} {pruned[n]} of {leaders[n]}" for n, size in enumerate(("small", "middling", "large")))


def needs(table, method, *arguments):
    return [data_needed(table, method(table, seed, *arguments)) for seed in range(SEEDS)]


def choose(table):
    for rule in (None, *({"min_iter": first, "eta": eta} for first in (1, 2) for eta in (2, 3))):
        keys = {"method": "bayes", "early_terminate": rule and {"type": "hyperband", **rule}}
        print(f"{rule or 'no pruning'}: {statistics.median(needs(table, ours, keys)):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["seq2seq", "hubert"])
    parser.add_argument("--choose", action="store_true", help="Compare pruning rules on the first table instead.")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    options = parser.parse_args()
    if options.choose:
        choose(Table(options.tables[0]))
    for name in [] if options.choose else options.tables:
        table = Table(name)
        good = sum(curve[-1] <= table.goal for curve in table.curves.values())
        own = needs(table, ours, DEFAULTS)
        print(
            f"{name}: {good} of {len(table.curves)} cells will do. Ours needs {statistics.median(own):.1f} trials' data"
        )
        peers = {"random": (optuna.samplers.RandomSampler, optuna.pruners.NopPruner())}
        for peer, arguments in (peers | {"Optuna's defaults": (optuna.samplers.TPESampler,)}).items():
            theirs = needs(table, optunas, *arguments)
            ratio = statistics.median(a / b for a, b in zip(own, theirs, strict=True))
            print(f"  {peer}: {statistics.median(theirs):.1f}; ours is {ratio:.2f} of that")
        print(f"  pruned although it would have led, by batch: {unjust_prunings(table, DEFAULTS)}")
        unpruned = unjust_prunings(table, DEFAULTS | {"method": "random"})
        print(f"  the same under random sampling, which tries more large batches: {unpruned}")
