"""Tests loading a sweep file with its flags."""

import json

import pytest

from isosweep.errors import InputError
from isosweep.sweepfile.loader import load
from isosweep.sweepfile.schema import Sweep
from support.paths import HUBERT, REPOSITORY
from support.sweep_files import RECIPE_FILE


@pytest.mark.parametrize("path", sorted((REPOSITORY / "sweeps").rglob("*.yaml")), ids=lambda path: path.stem)
def test_our_files_are_valid_and_survive_json(path):
    loaded = load(path)
    assert loaded.warnings == []
    assert Sweep.model_validate_json(loaded.sweep.model_dump_json()).fingerprint == loaded.sweep.fingerprint


def test_json_and_nested_groups(read_sweep):
    values = read_sweep().model_dump(mode="json")
    assert read_sweep(json.dumps(values, indent="\t")).fingerprint == read_sweep().fingerprint
    nested = read_sweep(RECIPE_FILE.replace("note: {value: café}", "model: {parameters: {depth: {value: 3}}}"))
    assert nested.recipe_config(nested.sample(0) | {"notional_batch": 96, "lr": 1}) == {
        "model": {"depth": 3},
        "notional_batch": 96,
        "lr": 1,
        "seed": 0,
        "max_updates": 42,
    }


def test_set_pins_a_parameter_and_moves_no_other(read_sweep):
    pins = ["lr=3e-4", "a=null", "b=dir: #1", "c=[1, 2]", "d='007'", "e=2024-01-01", "training.budget.updates=4"]
    sweep = read_sweep(RECIPE_FILE, *pins)
    pinned = {"lr": 3e-4, "a": None, "b": "dir: #1", "c": [1, 2], "d": "007", "e": "2024-01-01"}
    assert sweep.sample(3) == read_sweep().sample(3) | pinned
    assert sweep.training.max_updates(16) == 4


def test_a_flag_supplies_what_to_run_and_a_pinned_parameter_keeps_its_condition(read):
    text = "method: grid\nmetric: {name: v}\nparameters: {a: {values: [x, z]}, b: {values: [1, 2], when: {a: z}}}"
    assert not read(text).sweep.is_runnable and read(text, program="t.py").sweep.is_runnable
    sweep = read(f"program: t.py\n{text}", "training.budget.updates=1", "b=7", recipe="m:f").sweep
    assert (sweep.program, sweep.recipe) == (None, "m:f")
    assert [sweep.sample(number) for number in range(sweep.trial_limit)] == [{"a": "x"}, {"a": "z", "b": 7}]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "data.rot=x",
            "--set data.rot=x: parameters.data.rot: the hubert recipe has no such parameter. Did you mean 'data.root'?",
        ),
        ("model.dropout=2", "--set model.dropout=2: parameters.model.dropout: this must be less than 1"),
        ("training.validatons=2", "Did you mean 'validations'?"),
        ("training.lr_scaling.rule=sqrt", "needs the batch that lr was chosen for"),
        ("lr", "write NAME=VALUE"),
    ],
)
def test_a_mistaken_flag_is_named(setting, message):
    with pytest.raises(InputError) as raised:
        load(HUBERT, [setting])
    assert message in str(raised.value)


def test_a_path_that_only_agents_know_still_counts_as_given():
    assert load(HUBERT, ["data.teacher=${envvar:TEACHER}", "data.teacher_layer=2"]).warnings == []
    with pytest.raises(InputError, match=r"needs data\.teacher"):
        load(HUBERT, ["data.teacher_layer=2"])
