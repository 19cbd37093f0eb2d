"""The same 24 trials of the sequence-to-sequence example, on two workers of unequal memory, against by_hand.py.

Each worker has one core. Both sides halve the trials from the first validation, unless --no-pruning. For the
spread, each worker then trains one configuration, and their difference is taken relative to their mean.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
from ruamel.yaml import YAML

from isosweep.sweepfile.loader import load
from launching import ROOT, launched

FILE, TRIALS, LIMITS = ROOT / "sweeps" / "examples" / "seq2seq.yaml", 24, ("12MiB", "48MiB")
ONE = {"notional_batch": 200, "lr": 0.01, "width": 64}


def ours(limits, pruning, pinned=None):
    """Seconds, trials lost, and the values of those that completed."""
    sweep = YAML(typ="safe").load(FILE) | {"method": "random", "run_cap": 1 if pinned else TRIALS}
    sweep["parameters"] |= {name: {"value": value} for name, value in (pinned or {}).items()}
    del sweep["limits"]
    if pruning:
        sweep["early_terminate"] = {"type": "hyperband", "min_iter": 1, "eta": 2}
    began, ended, found = launched(sweep, [["--devices=cpu", f"--memory-limit={limit}"] for limit in limits])
    assert pinned or [trial.params for trial in found.trials] == samples()
    return ended - began, found.status.counts["failed"], [t.value for t in found.trials if t.state == "complete"]


def theirs(limits, pruning, pinned=None):
    with tempfile.TemporaryDirectory() as folder:
        study = optuna.create_study(study_name="peer", storage=(storage := f"sqlite:///{folder}/peer.db"))
        for params in [pinned] if pinned else samples():
            study.enqueue_trial(params)
        script, began = Path(__file__).with_name("by_hand.py"), time.time()
        workers = [subprocess.Popen([sys.executable, script, storage, limit, str(pruning)]) for limit in limits]
        assert [worker.wait() for worker in workers] == [0] * len(limits)
        seconds, trials = time.time() - began, study.trials
    lost = sum(trial.state.name == "FAIL" for trial in trials)
    return seconds, lost, [trial.value for trial in trials if trial.state.name == "COMPLETE"]


def samples():
    return [*map(load(FILE).sweep.sample, range(TRIALS))]


def spread(side):
    values = [value for limit in LIMITS for value in side([limit], False, ONE)[2]]
    return f"{abs(values[0] - values[1]) / statistics.mean(values):.2g}" if len(values) == 2 else "one was lost"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-pruning", dest="pruning", action="store_false")
    options, os.environ["OMP_NUM_THREADS"] = parser.parse_args(), "1"
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ratios = []
    for _ in range(options.rounds):
        both = {"ours": ours(LIMITS, options.pruning), "by hand": theirs(LIMITS, options.pruning)}
        for name, (seconds, lost, values) in both.items():
            print(f"{name}: {seconds:.0f} s, {lost} lost, {len(values)} complete, best {min(values):.4f}", flush=True)
        ratios.append(both["ours"][0] / both["by hand"][0])
    print(f"our time over theirs: {statistics.median(ratios):.2f}")
    print(f"spread across workers: ours {spread(ours)}, by hand {spread(theirs)}")
