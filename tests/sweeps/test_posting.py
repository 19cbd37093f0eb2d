"""The flags of `sweep agent --on`, and the job script."""

import pytest

from isosweep.cli.commands.agents import minutes
from isosweep.clusters import on_slurm
from isosweep.clusters.remote_agent import ClusterRequest
from isosweep.errors import InputError


@pytest.mark.parametrize(
    ("text", "expected"),
    [("90", 90), ("10:30", 11), ("04:00:00", 240), ("2-12", 3600), ("1-00:30", 1470), ("4h", 240), ("1.5d", 2160)],
)
def test_times_are_ours_or_slurms(text, expected):
    assert minutes(text) == expected


def test_a_dry_run_prints_the_script_with_no_secret_and_submits_nothing(shell):
    flags = ["--workers=3", "--gpus=2", "--partition=a b;c", "--time=8m", "--sbatch=--account=speech", "--dry-run"]
    lines = shell.run("agent", "--on=slurm", *flags, env={"SWEEP_TOKEN": "hunter2"}).stdout.splitlines()
    options = {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}
    wanted = {"array=0-2%3", "gres=gpu:2", "partition='a b;c'", "time=8", "signal=USR2@120", "account=speech"}
    assert wanted | {"requeue", "cpus-per-task=8"} <= options and lines[0] == "#!/bin/bash"
    assert not any("hunter2" in line for line in lines) and not (shell.home / "slurm").exists()


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"partition": "a\nreboot"}, "line breaks"),
        ({"sbatch": ("-A x",)}, "long options"),
        ({"sbatch": ("time=5",)}, "Use --time"),
    ],
)
def test_what_would_spoil_the_script_is_refused(asked, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        on_slurm.script(ClusterRequest(1, gpus=1, **asked), tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workers=2", "goes with --on ray or --on slurm"),
        ("--on=ray --dry-run", "goes with --on slurm"),
        ("--on=slurm --devices=0", "Use --gpus"),
        ("--on=slrum", "Did you mean 'slurm'?"),
        ("--on=slurm --time=1", "2m or more"),
        ("--on=slurm --time=1h30m", "01:30:00"),
        ("--on=slurm --gpus=a100:2", "gres=gpu:TYPE:N"),
    ],
)
def test_flags_that_do_not_belong_are_refused(flags, cause, shell):
    assert cause in shell.run("agent", *flags.split(), status=2).stderr


def test_nothing_is_asked_of_a_cluster_without_a_controller(shell):
    assert "`sweep launch` or `sweep serve` starts one" in shell.run("agent", "--on=slurm", status=1).stderr
