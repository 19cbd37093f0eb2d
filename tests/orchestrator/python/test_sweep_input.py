import subprocess
import sys

import numpy as np
import pytest

import isosweep
from isosweep.errors import InputError
from isosweep.python.sweep_input import read_sweep

SEARCH = {"method": "grid", "metric": {"name": "v"}, "parameters": {"x": {"values": [1, 2]}}}
NO_FLAGS = {"program": None, "recipe": None}


def test_importing_the_package_loads_no_library():
    code = "import sys, isosweep; sys.exit(bool({'pydantic', 'numpy', 'torch', 'pandas'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_python_values_keep_their_meaning_and_the_dict_is_left_alone():
    values = [1e-5, "1e-5", "no", None, np.float32(0.5), "🙂\n"]
    search = SEARCH | {"parameters": {"x": {"values": values}, "n": {"values": range(2)}}}
    sweep = read_sweep(search, lambda: None, {"y": "010"}, NO_FLAGS).sweep
    assert [parameter.choices for parameter in sweep.parameters.values()] == [values, [0, 1], ["010"]]
    assert search.keys() == SEARCH.keys() and list(search["parameters"]) == ["x", "n"]


def test_a_function_is_a_recipe_only_with_a_config_and_a_budget():
    def is_recipe(function, pinned):
        return read_sweep(SEARCH, function, pinned, NO_FLAGS).sweep.recipe is not None

    budget = {"training.budget.epochs": 2}
    assert is_recipe(lambda config: None, budget)
    assert not is_recipe(lambda config: None, {}) and not is_recipe(lambda: None, budget)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((SEARCH,), "names nothing to run"),
        ((SEARCH, print), "function=..."),
        ((SEARCH, 0, None, lambda a, b: None), r"this one takes \(a, b\)"),
        ((SEARCH | {"method": "gird"},), "^the sweep: method: 'gird' is not allowed. Did you mean 'grid'"),
        ((SEARCH | {"parameters": {"x": {"values": [int]}}},), "Give its name"),
        (([],), "not a list"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        isosweep.launch(*arguments)


def test_a_dicts_whole_floats_stay_floats_unless_they_are_counts():
    values = {"program": "t.py", "method": "grid", "parameters": {"x": {"value": [1.0, 1e3, 1000.05, "1000.0"]}}}
    sweep = read_sweep(values, None, {"y": 2e4}, {"program": None, "recipe": None}).sweep
    assert repr(sweep.program_config(sweep.sample(0))) == repr({"x": [1.0, 1000, 1000.05, "1000.0"], "y": 20000})
