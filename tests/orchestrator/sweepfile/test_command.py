"""Tests the macros of a program's command line."""

import pytest

from isosweep.sweepfile import command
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
        ("${args_append_hydra}", ["+a.b=1e-05", "+f=False", "+n=1000", "+opt={'to': [1, None]}", "+t=True"]),
        ("${args_override_hydra}", ["++a.b=1e-05", "++f=False", "++n=1000", "++opt={'to': [1, None]}", "++t=True"]),
        ("${args_json}", ['{"a.b": 1e-05, "f": false, "n": 1000, "opt": {"to": [1, null]}, "t": true}']),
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
    sweep = read(f"{PROGRAM_HEAD}parameters: {{{values}, opt: {{parameters: {{to: {{value: [1.0, null]}}}}}}}}").sweep
    assert command.command_line([item], sweep.program, sweep.program_config(sweep.sample(0)), "config.json") == words
