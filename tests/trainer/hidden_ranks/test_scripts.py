"""Compares scripts on two and three real ranks, under `hide_ranks`, with plain Lightning on one device."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache

import pytest
import torch

import isobatch
from support import hidden_rank_cases as cases
from support import hidden_rank_scripts as scripts
from support.paths import REPOSITORY
from support.training import ours, plain

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hidden ranks")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hidden-ranks")
    command = [sys.executable, "-m", "support.hidden_rank_cases", str(folder)]
    launcher = subprocess.Popen(command, cwd=REPOSITORY / "tests", start_new_session=True)
    try:
        assert launcher.wait(300) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
    return folder


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, folder):
    """Return each rank's results, by case."""
    return [torch.load(folder / f"{request.param}/{rank}.pt", weights_only=False) for rank in range(request.param)]


@cache
def on_one_device(script):
    return cases.outcome(script, plain)[0]


def assert_is_one_devices(seen, script):
    torch.testing.assert_close(seen, on_one_device(script), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("script", scripts.SCRIPTS)
def test_every_rank_sees_what_one_device_does(ranks, script):
    for results in ranks:
        assert_is_one_devices(results[script.__name__][0], script)


@pytest.mark.parametrize("script", scripts.CONTROLS)
def test_control_without_hiding_it_does_not(folder, script):
    seen, _ = torch.load(folder / "2/0.pt", weights_only=False)[f"control {script.__name__}"]
    with pytest.raises(AssertionError):
        assert_is_one_devices(seen, script)


def test_only_a_step_that_keeps_its_rows_loses_the_step_mode(ranks):
    by_layers = {script for script in scripts.SCRIPTS if ranks[0][script.__name__][1] != "step"}
    assert by_layers == {scripts.Counting, scripts.KeepingRowsInMetrics, scripts.ManualAndUnedited}


def test_a_step_that_runs_its_own_backward_pass_is_refused_unless_the_ranks_are_hidden(ranks):
    assert all("Call trainer.hide_ranks()" in results["manual"] for results in ranks)


def test_what_coordinates_the_ranks_stays_real(ranks):
    for rank, results in enumerate(ranks):
        assert results["coordinating"]["seen"] == {
            "ranks": [rank] * 3,
            "is_writer": [rank == 0] * 2,
            "broadcast": 1,
            "objects": list(range(len(ranks))),
            "flag": 1,
            "shape": (scripts.VALIDATION_ROWS, 3),
        }


def test_lightning_stops_all_ranks_early_and_saves_once(ranks, folder):
    assert [results["coordinating"]["updates"] for results in ranks] == [6] * len(ranks)
    assert [file.name for file in (folder / f"{len(ranks)}/checkpoints").iterdir()] == ["epoch=0-step=3.ckpt"]


def test_metrics_from_two_ranks_resume_on_one_and_on_three(folder):
    on_one, _ = cases.outcome(scripts.Measuring, ours, isobatch.ExactResume(0, folder / "2/saved.ckpt"))
    on_three = [torch.load(folder / f"3/{rank}.pt", weights_only=False)["resumed"] for rank in range(3)]
    for resumed in (on_one, *on_three):
        torch.testing.assert_close(resumed["seen"], on_one_device(scripts.Measuring)["seen"])


def test_the_ranks_are_hidden_before_fit_too(ranks):
    assert [results["script level"] for results in ranks] == [(12, [0, 1, 2, 3])] * len(ranks)


@pytest.mark.parametrize(
    ("case", "remedy"),
    [("local rank", "do not shard"), ("environment", "get_world_size()"), ("forced", 'Leave out split="step"')],
)
def test_what_cannot_be_hidden_is_refused_on_every_rank(ranks, case, remedy):
    for results in ranks:
        assert remedy in results[case]
