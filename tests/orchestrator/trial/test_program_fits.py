"""Tests that all ranks give a program's call to `fit` one number, which only a retry of that call shares."""

import subprocess
from contextlib import ExitStack

import pytest

from isosweep.trial.program.fits import ProgramFits


def launch(fits, ranks, is_finished, argument="a", **variables):
    """Start a process for each rank, have them call `fit` twice, and return the numbers that they got."""
    numbers = []
    with ExitStack() as stack:
        pids = {}
        for rank in ranks:
            command = ["/bin/sh", "-c", "echo started; read line", argument]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, env={"RANK": str(rank), **variables}, **pipes))
            process.stdout.readline()
            pids[rank] = process.pid
        for index in range(2):
            numbers += [fits.on_fitting(pids[rank], index, is_rank_zero=rank == 0)["number"] for rank in ranks]
            fits.on_training(is_finished=is_finished or index == 0)
    return numbers


@pytest.mark.parametrize("ranks", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("is_finished", "difference", "is_retry"),
    [
        (True, {}, False),
        (False, {}, True),
        (False, {"TORCHELASTIC_RESTART_COUNT": "1"}, True),
        (False, {"argument": "b"}, False),
        (False, {"FOLD": "2"}, False),
    ],
)
def test_the_numbers_go_on_in_the_next_process_unless_it_is_a_retry(tmp_path, ranks, is_finished, difference, is_retry):
    fits = ProgramFits(tmp_path)
    assert launch(fits, (0, 1), is_finished) == [0, 0, 1, 1]
    assert launch(fits, ranks, True, **difference) == ([0, 0, 1, 1] if is_retry else [2, 2, 3, 3])
