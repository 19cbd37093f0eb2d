"""The flags of `sweep agent --on`, the job script, and what a queued job has stored."""

import json
import pickle

import pytest

from isosweep.agent.agent import AgentOptions
from isosweep.agent.devices import DeviceLimits
from isosweep.clusters import on_slurm
from isosweep.clusters.remote_agent import ClusterRequest, RemoteAgentConfig
from isosweep.errors import InputError

# Version 0.1.0 wrote both of these.
RELEASED_CONFIG = (
    '{"sweep":"s","url":"https://login:8642","token":"secret","certificate":"PEM","name":"n","limits":{"devices":"cpu",'
    '"devices_per_trial":2,"memory_limit":1024,"max_micro_batch":8.0,"share":[1,2],"trials_per_device":3,"cpus":4},'
    '"terms":{"count":5,"exit_when_done":true,"ignore_code":true,"max_idle":120.0},"variables":{"A":"b"}}'
)
RELEASED_JOB = (
    b"ccopy_reg\n_reconstructor\np0\n(cisosweep.clusters.on_slurm\nAgent\np1\nc__builtin__\nobject\np2\nNtp3\nRp4\n"
    b"(dp5\nVfile\np6\nV/state/slurm/posting.json\np7\nsVwarning_seconds\np8\nI120\nsb."
)


def test_a_job_that_the_release_queued_still_unpickles():
    assert pickle.loads(RELEASED_JOB) == on_slurm.Agent(file="/state/slurm/posting.json", warning_seconds=120)


def test_a_released_posting_json_still_loads_with_every_value():
    config = RemoteAgentConfig.model_validate_json(RELEASED_CONFIG)
    assert config.limits == DeviceLimits("cpu", 2, 1024, 8.0, (1, 2), 3, 4)
    assert config.terms == AgentOptions(count=5, exit_when_done=True, ignore_code=True, max_idle=120)
    assert json.loads(config.model_dump_json(exclude={"terms": {"python"}})) == json.loads(RELEASED_CONFIG)


def test_a_dry_run_prints_the_script_with_no_secret_and_submits_nothing(shell):
    flags = ["--workers=3", "--gpus=2", "--partition=a b;c", "--time=8m", "--sbatch=--account=speech", "--dry-run"]
    lines = shell.run("agent", "--on=slurm", *flags, env={"SWEEP_TOKEN": "hunter2"}).stdout.splitlines()
    options = {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}
    wanted = {"array=0-2%3", "gres=gpu:2", "partition='a b;c'", "time=8", "signal=USR2@120", "account=speech"}
    assert wanted | {"requeue", "cpus-per-task=8"} <= options and lines[0] == "#!/bin/bash"
    assert not any("hunter2" in line for line in lines) and not (shell.home / "slurm").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"partition": "a\nreboot"}, "line breaks"),
        ({"sbatch": ("-A x",)}, "long options"),
        ({"sbatch": ("time=5",)}, "Use --time"),
    ],
)
def test_what_would_spoil_the_script_is_refused(fields, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        on_slurm.script(ClusterRequest(1, gpus=1, **fields), tmp_path)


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


def test_nothing_is_fields_of_a_cluster_without_a_controller(shell):
    assert "`sweep launch` or `sweep serve` starts one" in shell.run("agent", "--on=slurm", status=1).stderr
