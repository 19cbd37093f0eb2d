"""Checks how a sweep is followed when its controller or its local agents have gone."""

import pytest

from isosweep.controller.listen import Listen
from isosweep.errors import SweepError
from isosweep.operations.background import BackgroundCommand
from isosweep.operations.control import apply_action
from isosweep.operations.follow import SweepFollower
from isosweep.operations.launch import LaunchOptions, launch_sweep
from isosweep.protocol.operator_api import ActionRequest
from isosweep.settings import Settings
from support.service import sweep


@pytest.fixture
def follower(tmp_path, monkeypatch):
    """A follower of a sweep that has not ended, and whose controller has exited."""
    monkeypatch.setenv("SWEEP_HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    with launch_sweep(Settings.load(), sweep(), LaunchOptions(Listen(port=0)), print) as launched:
        return SweepFollower("s", launched.address.database, client=launched.client)


def test_a_silent_controller_is_waited_for_and_the_database_gives_the_ending(follower):
    feeds, notes = [], []
    with pytest.raises(SweepError):
        follower.follow(feeds.append, notes.append, max_silence=-1)
    with pytest.raises(TimeoutError):
        follower.follow(feeds.append, timeout=0)
    assert (feeds, len(notes)) == ([], 1)

    apply_action("cancel", ActionRequest(), database=None)
    assert follower.follow(feeds.append).state == feeds[0].status.state == "cancelled"


def test_following_ends_when_all_local_agents_have_failed(follower, tmp_path):
    follower.agents = [BackgroundCommand(["agent", "--count=0"], tmp_path / "agent.log")]
    follower.agents[0].process.wait()
    with pytest.raises(SweepError, match=r"The local agents failed.*--count"):
        follower.follow(print)
