"""How a program under a wrapper script ends."""

import sys

import pytest

from isosweep.trial import program_runner
from isosweep.trial.messages import TrialEnded
from support.trial import PROGRAM, FakeChannel, make_job

SCRIPT = """
import sys, isosweep
if "logs" in sys.argv:
    isosweep.report(loss=1)
if "counts" in sys.argv:
    isosweep.report(files=3)
if "raises" in sys.argv:
    raise KeyError("a bug")
"""


@pytest.mark.parametrize(
    ("wrapper", "state"),
    [
        ("train logs | cat", "complete"),
        ("train logs raises | cat", "failed"),
        ("train logs raises; train counts", "failed"),
        ("train logs raises || train logs", "complete"),
        ("train logs; train counts raises | cat", "complete"),
    ],
)
def test_a_trial_fails_if_the_last_python_that_logged_the_metric_raised(tmp_path, monkeypatch, wrapper, state):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    (tmp_path / "train.py").write_text(SCRIPT)
    command = ["sh", "-c", f'train() {{ "$0" train.py "$@"; }}; {wrapper}', sys.executable]
    channel = FakeChannel()
    program_runner.run(make_job(tmp_path, PROGRAM, command=command), channel)
    (ending,) = channel.sent(TrialEnded)
    assert ending.outcome.state == state
    if state == "failed":
        assert ending.outcome.cause == "error" and "status 1" in ending.outcome.error
