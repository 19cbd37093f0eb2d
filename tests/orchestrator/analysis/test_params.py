"""Checks which parameters are taken for the batch and the learning rate."""

from isosweep.analysis.params import BatchAndLrParams
from support.planted import RANGES
from support.service import sweep


def test_a_programs_usual_names_are_found():
    names = {"optim.learning-rate": RANGES["lr"], "eval.batch_size": {"value": 8}, "batch_size": {"values": [8, 16]}}
    params = BatchAndLrParams.find(sweep(recipe=None, program="t.py", parameters=names))
    assert (params.batch_name, params.lr_name) == ("batch_size", "optim.learning-rate")


def test_a_list_of_sizes_is_not_taken_for_the_batch():
    parameters = {"batch_size": {"values": [[4, 8], [8, 16]]}, "lr": {"values": [1, 2]}}
    found = BatchAndLrParams.find(sweep(parameters=parameters))
    assert (found.batch_name, found.lr_name) == (None, "lr")
