"""How long `sweep --help` and `sweep status` take with 10,000 trials stored, against Optuna's own command."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isosweep.controller.controller import opened
from isosweep.storage.database import Database
from isosweep.sweepfile.loader import load
from isosweep.sweepfile.sections import Limits
from launching import ROOT, environment

TRIALS, ROUNDS = 10_000, 11


def fill(folder):
    sweep = load(ROOT / "sweeps" / "hubert.yaml", run_cap=2 * TRIALS).sweep
    sweep = sweep.model_copy(update={"method": "bayes", "limits": Limits()})
    with opened(Database(f"{folder}/sweeps.db"), Path(folder), 30) as controller:
        writer = controller.services.writer
        stored = writer.add_sweep(sweep, sweep.name, None)
        for number in range(TRIALS):
            trial = writer.add_trial(stored.id, number, sweep.sample(number), "random")
            writer.update_trial(trial, state="complete", value=trial.params["lr"], curve=[trial.params["lr"]] * 6)
        controller.resume_all()  # which writes the study


def seconds(program, arguments, folder):
    began, command = time.perf_counter(), [Path(sys.executable).with_name(program), *arguments]
    subprocess.run(command, env=environment(folder), check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        fill(folder)
        best = ["best-trial", "--study-name=hubert", f"--storage=sqlite:///{folder}/sweeps.db"]
        for own, peer in ((["--help"], ["--help"]), (["status"], best)):
            pairs = [(seconds("sweep", own, folder), seconds("optuna", peer, folder)) for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(a / b for a, b in pairs)
            print(f"sweep {own[0]}: {ours:.2f} s; optuna {peer[0]}: {theirs:.2f} s; ratio {ratio:.2f}")
