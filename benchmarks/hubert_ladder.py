"""Sweeps the small HuBERT on a ladder, and trains its advice and its lowest rung's winner for longer.

Run it as `python benchmarks/hubert_ladder.py AUDIO_FOLDER`.
"""

import argparse
import statistics
from pathlib import Path

from ruamel.yaml import YAML

from isosweep.analysis.budget_trend import recommend_for_budget
from isosweep.analysis.params import BatchAndLrParams
from launching import ROOT, launched

RUNGS = [400, 1600, 6400]
LONG = 4 * RUNGS[-1]
SEEDS = [1, 2, 3]
AGENTS = [["--cpus=1"]] * 2


def small_hubert(audio, parameters, budget, **keys):
    sweep = YAML(typ="safe").load(ROOT / "sweeps" / "hubert.yaml")
    del sweep["limits"], sweep["run_cap"]
    sweep["parameters"] |= {"data.root": {"value": str(audio.resolve())}, **parameters}
    sweep["training"] = {"budget": {"units": budget}, "validations": 1}
    return sweep | keys


def train_long(audio, batch, lr):
    """Return the loss of each seed at the long budget."""
    parameters = {"notional_batch": {"value": batch}, "lr": {"value": lr}, "seed": {"values": SEEDS}}
    history = launched(small_hubert(audio, parameters, LONG, method="grid"), AGENTS)[2]
    return [trial.value for trial in history.trials]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path)
    audio = parser.parse_args().audio
    ranges = {
        "notional_batch": {"distribution": "q_log_uniform_values", "min": 8, "max": 128, "q": 4},
        "lr": {"distribution": "log_uniform_values", "min": 2e-4, "max": 2e-2},
    }
    history = launched(small_hubert(audio, ranges, RUNGS, method="qmc", run_cap=28), AGENTS)[2]
    for trial in history.trials:
        print(trial.settings, trial.state, trial.value, flush=True)
    advice = recommend_for_budget(BatchAndLrParams.find(history.sweep), history.trials, LONG)
    print(advice, flush=True)

    lowest = [trial for trial in history.trials if trial.budget == RUNGS[0] and trial.state == "complete"]
    winner = min(lowest, key=lambda trial: trial.value).params
    contenders = {"advice": (advice.batch, advice.lr), "lowest rung's winner": (winner["notional_batch"], winner["lr"])}
    for name, (batch, lr) in contenders.items():
        values = train_long(audio, batch, lr)
        print(f"{name}, batch {batch} and rate {lr:.3g}: mean {statistics.fmean(values):.4f} of {values}", flush=True)


if __name__ == "__main__":
    main()
