"""Has a release write the files that tests/end_to_end/test_stored_data.py opens.

For a new release, copy the latest `project` folder to tests/released/COMMIT/, and run this with that release's Python:

    PYTHONPATH=tests RELEASE/.venv/bin/python tests/released/write.py tests/released/COMMIT

Check that the files name no path or host of yours. Never change them afterwards: sweeps hold digests of the project.
"""

import json
import math
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import soundfile

import isosweep
from support.shell import Shell, eventually

FOLDER = Path("/tmp/project")
NAMES = ("recipe", "script", "function", "hubert")
UNWANTED = shutil.ignore_patterns("*.token", "*.lock", "*.sh", "controller.json", "wandb", "work", "projects")
SLOWLY = {"SECONDS_PER_UPDATE": "2"}
"""A trial is paused only if it trains for much longer than it takes to start."""


def write_audio(folder):
    """Write six clips of 0.4 s, with their manifests. Each has four tones, and a frame's label is its tone."""
    folder.mkdir(exist_ok=True)
    for split, clips in {"train": range(4), "valid": range(4, 6)}.items():
        rows, labels = [folder.name], []
        for clip in clips:
            tones = [(clip + frame // 5 * (1 + clip % 3)) % 5 for frame in range(20)]
            samples = [0.3 * math.sin(0.1 * (1 + tones[index // 320]) * index) for index in range(6400)]
            soundfile.write(folder / f"{clip}.flac", samples, 16000)
            rows.append(f"{clip}.flac\t{len(samples)}")
            labels.append(" ".join(map(str, tones[:-1])))
        (folder / f"{split}.tsv").write_text("\n".join(rows) + "\n")
        (folder / f"{split}.km").write_text("\n".join(labels) + "\n")


def load(shell, name):
    return isosweep.load(name, db=shell.home / "sweeps.db")


def interrupt(shell, arguments, update=5, stop=lambda command: command.process.terminate()):
    """Start a command, and call `stop` when its trial has made that update."""
    command = shell.start(*arguments, env={"HOLD_AT_UPDATE": str(update)})
    eventually((FOLDER / "held").exists)
    stop(command)
    (FOLDER / "held").unlink()
    command.process.wait()


def stop_controller(shell):
    shell.controller.process.terminate()
    shell.controller.wait()


def run_undisturbed(shell):
    """Return the results of every cell of every sweep, from grids in which no trial is paused or stopped."""
    shell.serve()
    shell.start_command(sys.executable, "launch_function.py").wait()
    for name in ("recipe", "script", "hubert"):
        (FOLDER / "grid.yaml").write_text((FOLDER / f"{name}.yaml").read_text().replace("freeze_thaw", "grid"))
        shell.run("launch", "grid.yaml", "--run-cap=10", "--detach")
    shell.run("agent", "--exit-when-done")
    stop_controller(shell)
    results = {name: [] for name in NAMES}
    for name in NAMES:
        for trial in load(shell, name).study().trials:
            record = load(shell, name).trials()[trial.number]
            curve = list(trial.intermediate_values.values())
            results[name].append({"params": record.params, "value": record.value, "curve": curve})
    shutil.rmtree(shell.home)
    return results


def leave_a_trial_paused(shell, name):
    """Run trials until one is paused for the last one, and cancel that, so that only the paused one can go on."""
    one_trial = ("agent", name, "--count=1", "--name=first")
    while "paused" not in [trial.state for trial in load(shell, name).trials()]:
        shell.run(*one_trial, env=SLOWLY)
    last = len(load(shell, name).trials())
    interrupt(shell, one_trial, 1, lambda agent: shell.run("cancel", name, f"--trial={last}"))


def queue_slurm_job(shell):
    """Submit an agent to an `sbatch` that only gives it a number."""
    (FOLDER / "bin").mkdir()
    for name in ("sbatch", "srun"):
        (FOLDER / "bin" / name).write_text("#!/bin/sh\necho Submitted batch job 1\n")
        (FOLDER / "bin" / name).chmod(0o755)
    path = {"PATH": f"{FOLDER / 'bin'}{os.pathsep}{shell.env['PATH']}"}
    shell.run("agent", "--on=slurm", "--name=queued", "--gpus=0", "--time=1h", "--max-idle=20s", env=path)


def leave_sweeps_unfinished(shell):
    shell.serve()
    shell.start_command(sys.executable, "launch_function.py").wait()
    for name in ("recipe", "script", "hubert"):
        shell.run("launch", f"{name}.yaml", "--detach")
    shell.run("enqueue", "script", "--set=lr=0.0001")  # A script is paused only once a trial has shown its length.
    leave_a_trial_paused(shell, "recipe")
    leave_a_trial_paused(shell, "script")
    shell.run("agent", "function", "--count=1", "--name=first")
    interrupt(shell, ("agent", "hubert", "--name=first"))
    queue_slurm_job(shell)
    stop_controller(shell)


def write(target):
    def store(name, value):
        (target / name).write_text(json.dumps(value, indent=2) + "\n")

    write_audio(target / "project" / "audio")
    shutil.copytree(target / "project", FOLDER)
    with Shell(FOLDER) as shell:
        shell.env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        shell.env["SWEEP_AGENT_TOKEN"] = "this-is-not-a-secret"  # The Slurm job's settings hold it.
        shell.env["PYTHONWARNINGS"] = "ignore"  # Warnings would put this machine's paths in the logs.
        store("undisturbed.json", run_undisturbed(shell))
        leave_sweeps_unfinished(shell)
        interrupt(shell, ("train", "recipe.yaml", "--set=lr=0.02", "--output=output"))
        shell.start_command(sys.executable, "diverging.py").wait()
        store("trials.json", {name: shell.json("trials", name) for name in NAMES})
    with closing(sqlite3.connect(shell.home / "sweeps.db")) as database:
        store("fingerprints.json", dict(database.execute("SELECT name, fingerprint FROM isosweep_sweeps")))
    for name in ("state", "output"):
        shutil.copytree(FOLDER / name, target / name, ignore=UNWANTED)
    shutil.copy(FOLDER / "diverging.ckpt", target)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
