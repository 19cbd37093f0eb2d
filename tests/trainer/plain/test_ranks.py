"""Compares loops on two real gloo ranks, of which only one cuts its calls, with plain torch in one process."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from support.paths import REPOSITORY
from support.plain_loops import Net, train
from support.training import gap

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("loop ranks")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return what each rank ended with, for each case."""
    pytest.importorskip("accelerate")
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "support.plain_loops.on_ranks", str(folder)]
    ranks = [
        subprocess.Popen(command, cwd=REPOSITORY / "tests", env=env | {"RANK": n, "LOCAL_RANK": n}) for n in ("0", "1")
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(folder / f"{rank}.pt") for rank in range(2))
    return {case: (first[case], second[case]) for case in first}


@pytest.mark.parametrize("case", ["accelerate", "fabric", "fitted before DDP", "fitted after DDP", "an unused layer"])
def test_each_rank_cuts_its_own_calls_and_the_update_is_that_of_all_their_rows(results, case):
    first, second = results[case]
    assert first["rows"] <= 3 < second["rows"]
    assert gap(first["weights"], second["weights"]) == 0
    expected = train(Net())
    assert gap({number: first["weights"][number] for number in expected}, expected) < 1e-6


@pytest.mark.parametrize("case", ["a collective that fits", "a collective under a limit on rows"])
def test_a_call_with_a_collective_runs_whole_and_once(results, case):
    assert gap(results[case][0]["weights"], results["a collective, unpatched"][0]["weights"]) < 1e-6


@pytest.mark.parametrize(
    ("case", "error", "reason"),
    [
        ("a collective that does not fit", "InexactSplitError", "exchanges data with other ranks"),
        ("FSDP 1", "UsageError", "under FSDP"),
        ("FSDP 2", "UsageError", "under FSDP"),
        ("DTensor", "UsageError", "DTensors"),
    ],
)
def test_what_cannot_be_cut_is_refused_with_the_reason(results, case, error, reason):
    for rank in results[case]:
        assert rank["error"].startswith(error) and reason in rank["error"]
