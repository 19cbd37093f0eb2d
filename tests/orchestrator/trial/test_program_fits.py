"""Tests that all ranks give a program's call to `fit` one number, which no other call has."""

import os
import subprocess

import pytest

from isosweep.trial.program_fits import ProgramFits


@pytest.mark.parametrize("ranks", [(0, 1), (1, 0)])
def test_the_numbers_go_on_after_a_process_that_has_ended_whichever_rank_asks_first(tmp_path, ranks):
    fits = ProgramFits(tmp_path)
    with subprocess.Popen(["true"]) as earlier:
        numbers = [fits.on_fitting(earlier.pid, index, is_rank_zero=True)["number"] for index in range(2)]
    for index in range(2):
        numbers += [fits.on_fitting(os.getpid() + rank, index, is_rank_zero=rank == 0)["number"] for rank in ranks]
    assert numbers == [0, 1, 2, 2, 3, 3]
