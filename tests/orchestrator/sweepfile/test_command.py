"""Tests the macros of a program's command line."""

import json

import jsonargparse
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from isosweep.analysis.exports import as_sweep_file
from isosweep.errors import InputError
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile import command
from isosweep.sweepfile.arguments import Parser
from support.sweep_files import PROGRAM_HEAD


@pytest.mark.parametrize(
    ("item", "words"),
    [
        ("${env}", ["/usr/bin/env"]),
        ("${interpreter}", ["python"]),
        ("${program}", ["train.py"]),
        ("${args}", ["--a.b=1e-05", "--f=False", "--n=1000", "--opt={'to': [1, None]}", "--t=True"]),
        ("${args_no_hyphens}", ["a.b=1e-05", "f=False", "n=1000", "opt={'to': [1, None]}", "t=True"]),
        ("${args_no_boolean_flags}", ["--a.b=1e-05", "--n=1000", "--opt={'to': [1, None]}", "--t"]),
        (
            "${args_no_equals}",
            ["--a.b", "1e-05", "--f", "False", "--n", "1000", "--opt", "{'to': [1, None]}", "--t", "True"],
        ),
        ("${args_append_hydra}", ["+a.b=1e-05", "+f=False", "+n=1000", "+opt.to=[1, null]", "+t=True"]),
        ("${args_override_hydra}", ["++a.b=1e-05", "++f=False", "++n=1000", "++opt.to=[1, null]", "++t=True"]),
        ("${args_json}", ['{"a.b": 1.0e-05, "f": false, "n": 1000, "opt": {"to": [1, null]}, "t": true}']),
        ("${args_json_file}", ["config.json"]),
        ("--data=${envvar:DATA}/${envvar:UNSET_NAME}", ["--data=/a b/UNSET_NAME"]),
        ("${envvar:DATA}", ["/a b"]),
        ("${unknown}", []),
        (0, ["0"]),
    ],
)
def test_macros_expand_as_in_wandb(read, monkeypatch, item, words):
    monkeypatch.setenv("DATA", "/a b")
    values = "t: {value: yes}, f: {value: no}, n: {value: 1e3}, a.b: {value: 1e-5}"
    sweep = read(f"{PROGRAM_HEAD}parameters: {{{values}, opt: {{parameters: {{to: {{value: [1, null]}}}}}}}}").sweep
    params = sweep.sample(0)
    trial = command.TrialValues(
        sweep.program_config(params), sweep.as_written(params), "config.json", parser=Parser.OTHER
    )
    assert command.command_line([item], sweep.program, trial) == words


def arguments(sweep, item, parser=Parser.OTHER, number=0):
    params = sweep.sample(number)
    trial = command.TrialValues(sweep.program_config(params), sweep.as_written(params), parser=parser)
    return command.command_line([item], sweep.program, trial)


def test_a_number_arrives_as_it_was_written(read):
    text = f"{PROGRAM_HEAD}parameters: {{x: {{values: [1.0, 1e3, 2.5e4, 7, 0.5, [2.0, 2e1]]}}}}"
    sweep = read(text).sweep
    expected = ["--x=1.0", "--x=1000", "--x=25000", "--x=7", "--x=0.5", "--x=[2.0, 20]"]
    assert sorted({arguments(sweep, "${args}", number=number)[0] for number in range(99)}) == sorted(expected)
    for number in range(12):
        exported = as_sweep_file(sweep, TrialRecord(number=0, state="complete", params=sweep.sample(number)))
        assert arguments(read(exported).sweep, "${args}") == arguments(sweep, "${args}", number=number)
    assert arguments(read(text, "x=3.0").sweep, "${args}") == ["--x=3.0"]
    assert arguments(read(text, "x=3e0").sweep, "${args}") == ["--x=3"]


def test_only_a_file_whose_values_have_changed_meaning_starts_a_new_sweep(read):
    for value, is_same in (("1e3", True), ("0.5", True), ("1.0", False)):
        sweep = read(f"{PROGRAM_HEAD}parameters: {{x: {{value: {value}}}}}").sweep
        stored_earlier = type(sweep).model_validate(sweep.model_dump(mode="json", exclude={"floats"}))
        assert (stored_earlier.fingerprint == sweep.fingerprint) == is_same
    assert arguments(stored_earlier, "${args}") == ["--x=1"]


def test_a_whole_number_beside_its_float_gets_a_warning(read):
    assert "1 and 1.0 count as one" in " ".join(read(f"{PROGRAM_HEAD}parameters: {{x: {{values: [1, 1.0]}}}}").warnings)


TEXTS = [
    "two words",
    "a,b",
    "x=y",
    "[1]",
    "null",
    "true",
    "no",
    "007",
    "1e3",
    ".5",
    "",
    "it's",
    "é(",
    "a\\b",
    "-",
    "_1",
]
VALUES = [None, True, 1.0, 1e-5, -3, [8, [None, "a b"]], {"k": {"j": 1e-5, "s": "1"}}, "resnet", "data/x.txt", *TEXTS]


@pytest.mark.parametrize("value", [*VALUES, "both ' and \"", "ends with \\", "\\'\\\""], ids=repr)
def test_hydra_reads_each_value_back(read, value):
    group = {"model": {"parameters": {"x": {"value": value}}}}
    sweep = read(f"{PROGRAM_HEAD}parameters: {json.dumps(group)}").sweep
    for item in ("${args_no_hyphens}", "${args_append_hydra}", "${args_override_hydra}"):
        (override,) = OverridesParser.create().parse_overrides(arguments(sweep, item, Parser.HYDRA))
        assert not override.is_sweep_override()
        assert (override.key_or_group, repr(override.value())) == ("model.x", repr(value))
    if value in VALUES:
        from_cli = OmegaConf.from_cli(arguments(sweep, "${args_no_hyphens}", Parser.HYDRA))
        assert repr(OmegaConf.to_container(from_cli)) == repr({"model": {"x": value}})


def test_lightnings_parser_gets_null_and_groups(read):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--model.name", type=str | None, default="a")
    parser.add_argument("--model.sizes", type=list[float | None])
    members = "name: {value: null}, sizes: {value: [1e-5, null]}"
    sweep = read(f"{PROGRAM_HEAD}parameters: {{model: {{parameters: {{{members}}}}}}}").sweep
    parsed = parser.parse_args(arguments(sweep, "${args}", Parser.JSONARGPARSE))
    assert parsed.as_dict() == {"model": {"name": None, "sizes": [1e-5, None]}}


def test_json_reads_the_same_as_yaml(read):
    sweep = read(f'{PROGRAM_HEAD}parameters: {{x: {{value: [1e-5, 1.5e-7, 1e30, "1e-05 \\" 2e-05"]}}}}').sweep
    (text,) = arguments(sweep, "${args_json}")
    assert yaml.safe_load(text) == json.loads(text) == {"x": [1e-5, 1.5e-7, 1e30, '1e-05 " 2e-05']}


def test_variables_expand_inside_an_item_once():
    trial = command.TrialValues(
        variables={"trial": "7", "trial_dir": "/t/${trial}"},
        config_copies={"a b.yaml": "/c"},
        environment={"E": "5", "SWEEP_SEED": "3"},
    )
    items = ["${trial}", "${trial_dir}/x-${trial}", "--c=${config:a b.yaml}", "${trial}-${envvar:E}", "x=${hydra:y}"]
    assert command.command_line(items, None, trial) == ["7", "/t/${trial}/x-7", "--c=/c", "7-5", "x=${hydra:y}"]
    assert command.expanded({"out": ["${trial}/${args}"]}, trial) == {"out": ["7/${args}"]}
    assert command.expanded(["${trial}", "${envvar:SWEEP_SEED}", "${envvar:E}"], trial) == [7, 3, "5"]


def test_set_reaches_a_projects_own_training_section(read):
    own = 'training.batch_size: {values: [8, 16]}, training.precision: {values: ["no", bf16]}'
    text = f"{PROGRAM_HEAD}parameters: {{{own}}}"
    assignments = ["training.batch_size=8", "training.precision=no", "training.n_epochs=3", "training.devices=2"]
    sweep = read(text, *assignments).sweep
    assert sweep.sample(0) == {"training.batch_size": 8, "training.precision": "no", "training.n_epochs": 3}
    assert (sweep.training.devices, sweep.training.precision) == (2, "32-true")
    with pytest.raises(InputError, match="Did you mean 'replace_trainer'"):
        read(text, "training.replace_trainr=true")
