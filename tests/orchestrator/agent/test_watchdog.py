"""How long a stopping agent waits for its trial, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from isosweep.agent import watchdog
from isosweep.checkpoints.saved import Saved
from isosweep.sweepfile.loader import load
from isosweep.trial.messages import Saving, StillRunning
from support.paths import HUBERT

SAVED = Saved(HUBERT, updates=1, resumable=True, is_result=False)


@pytest.mark.parametrize(
    ("messages", "seconds"),
    [
        ([], 0),
        ([StillRunning(1)], 8),
        ([StillRunning(1, is_validating=True)], 60),
        ([StillRunning(1), Saving()], 300),
        ([StillRunning(1), Saving(), SAVED], 8),
    ],
)
def test_a_stuck_trial_is_given_up_according_to_its_last_message(messages, seconds, tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: now))
    assignment = SimpleNamespace(sweep=load(HUBERT, []).sweep, lease_seconds=60)
    watcher = watchdog.Watchdog(assignment, None, tmp_path / "log")
    for message in messages:
        watcher.observe(message)
    now = 1
    while watcher.is_worth_waiting_for(now):
        now += 1
    assert now == seconds + 1
