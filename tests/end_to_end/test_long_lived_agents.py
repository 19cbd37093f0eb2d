"""What an agent must not take from the day on which it started, or from the job that it runs in, or leave behind."""

import os
import pty
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import isobatch
import isosweep
from support.shell import eventually

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_it_runs_the_trainer_and_the_isosweep_that_are_on_disk_now(shell):
    for package in (isosweep, isobatch):
        shutil.copytree(Path(package.__file__).parent, shell.folder / "installed" / package.__name__)
    shell.env |= {"PYTHONPATH": str(shell.folder / "installed"), "WANDB_MODE": "disabled"}
    shell.serve()
    agent = shell.start("agent", "--count=3")
    agent.wait_for("is ready")

    def output_after_editing(file, line):
        with (shell.folder / "installed" / file).open("a") as source:
            source.write(f"\n{line}\n")
        shell.run("launch", shell.toy_sweep(), "--run-cap=1")
        return shell.run("logs", 0).stdout

    edit = "_fit = Trainer.fit\nTrainer.fit = lambda *given: print('the new trainer') or _fit(*given)"
    assert "the new trainer" in output_after_editing("isobatch/trainer.py", edit)
    edit = "_add = LogBuffer.add\nLogBuffer.add = lambda self, line: _add(self, f'the new agent: {line}')"
    assert "the new agent" in output_after_editing("isosweep/agent/log_buffer.py", edit)
    shell.run("launch", "toy.yaml", "--run-cap=1")
    assert agent.wait().count("is ready") == 2  # and its count ran on


LOGGING = """
import os, lightning, isosweep
from lightning.pytorch.loggers import CSVLogger
from toy import build
module, (train, validation) = build({"notional_batch": 24, "lr": 0.01})
logger = CSVLogger(".", name=f"logs-{os.getpid()}")
lightning.Trainer(max_epochs=1, logger=logger, enable_checkpointing=False).fit(module, train, validation)
isosweep.report(float(os.path.exists(f"{logger.log_dir}/metrics.csv")))
"""


@pytest.mark.parametrize("command", [None, ["python", "-u", "${program}"]], ids=["warm", "cold"])
def test_a_trial_is_no_rank_of_the_job_that_its_agent_runs_in(shell, command):
    slurm = {"SLURM_PROCID": "3", "SLURM_LOCALID": "3", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "9", "SLURM_NODEID": "1"}
    shell.env |= slurm | {"JSM_NAMESPACE_RANK": "3", "WANDB_MODE": "disabled"}
    file = shell.program_sweep("s", shell.script("logged.py", LOGGING), {"n": [1]}, command=command)
    assert [trial["value"] for trial in shell.ended(file, "--agents=1", "--port=0")] == [1]


@pytest.mark.parametrize("how", ["the signal", "a closed terminal"])
def test_a_launch_that_is_hung_up_on_hands_its_trial_back_with_a_checkpoint(shell, how):
    shell.env |= {"WANDB_MODE": "disabled", "TERM": "xterm", "TOY_SECONDS_PER_UPDATE": "0.5"}
    (shell.folder / "hold").touch()
    ours, theirs = pty.openpty()
    command = [
        "env",
        "--default-signal=HUP",
        "setsid",
        "--ctty",
        *shell.command,
        "launch",
        shell.toy_sweep(training={"validations": 1}),
        "--agents=1",
    ]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*command, "--port=0"], cwd=shell.folder, env=shell.env, **streams) as launch:
        os.close(theirs)
        os.set_blocking(ours, False)
        with os.fdopen(ours, "rb", buffering=0) as terminal:
            eventually(lambda: [terminal.read()] and (shell.folder / "held").exists())
            if how == "the signal":
                launch.send_signal(signal.SIGHUP)
            else:
                terminal.close()
            eventually(
                lambda: any("asked to stop" in log.read_text() for log in shell.home.glob("logs/agent-*.log")), 20
            )
            launch.send_signal(signal.SIGHUP)  # a shell sends it once more
            (shell.folder / "hold").unlink()
            launch.wait(60)
    (trial,) = shell.json("trials")
    assert trial["state"] == "queued" and trial["updates"] >= 4


PRINTING = """
import os, time
for _ in range(64):
    print(("x" * 1023 + "\\n") * 1024, end="")
open("printed", "w")
while os.path.exists("hold"):
    time.sleep(0.02)
raise KeyError("the last words")
"""


def test_a_trials_output_is_capped_on_the_agents_disk_and_old_logs_are_deleted(shell):
    (shell.home / "logs").mkdir(parents=True)
    (old := shell.home / "logs" / "agent-1-0.log").touch()
    os.utime(old, (0, time.time() - 8 * 24 * 3600))
    (shell.folder / "hold").touch()
    file = shell.program_sweep("s", shell.script("printing.py", PRINTING), {"n": [1]})
    launch = shell.start("launch", file, "--agents=1", "--port=0")
    eventually((shell.folder / "printed").exists)
    (log,) = shell.home.glob("work/*/*/output.log")
    eventually(lambda: log.stat().st_size <= 16 * 2**20, 10)
    (shell.folder / "hold").unlink()
    launch.wait(1)
    assert "KeyError: 'the last words'" in shell.json("trials")[0]["error"].partition("\n")[0]
    text = shell.run("logs", 0).stdout
    assert text.startswith("[sweep] attempt 1") and "bytes are left out" in text and "the last words" in text[-200:]
    assert not old.exists()
