"""Sweep files that were written for W&B."""

import csv
import json

import jsonschema
import pytest
import yaml

from isosweep.errors import InputError
from isosweep.sweepfile import command, json_schema
from isosweep.sweepfile.loader import load
from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.yaml_reader import read_document
from support.paths import REPOSITORY, public_data

HEAD = "program: train.py\nmethod: random\nrun_cap: 3\nmetric: {name: loss}\n"
ONE = "parameters: {x: {values: [1, 2]}}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *settings, **keys):
        (tmp_path / "s.yaml").write_text(text, encoding="utf-8")
        return load(tmp_path / "s.yaml", settings, **keys)

    return read


def with_x(spec, head=HEAD):
    return f"{head}parameters:\n  x: {spec}\n"


def test_public_files_are_accepted_or_refused_as_by_wandb_and_the_json_schema_agrees():
    folder, schema = public_data("wandb-sweeps"), jsonschema.Draft202012Validator(json_schema.make_schema())
    causes = {"19": ":16: parameters.CLIP_EPS.values: uniform does not take values", "45": ":17: parameters.run_cap: "}
    with (folder / "index.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    assert len(rows) > 20
    for row in rows:
        path = folder / row["file"]
        if row["valid"] == "yes":
            loaded = load(path)
            assert loaded.sweep.sample(0).keys() == loaded.sweep.parameters.keys()
            assert Sweep.model_validate_json(loaded.sweep.model_dump_json()).fingerprint == loaded.sweep.fingerprint
            is_clean = all("run_cap: with no" in warning for warning in loaded.warnings)
        else:
            with pytest.raises(InputError, match=causes[path.name[:2]]):
                load(path)
            is_clean = False
        assert schema.is_valid(read_document(path).values) is is_clean, path


def test_the_published_schema_is_current_and_fits_our_files():
    published = json.loads((REPOSITORY / "sweeps" / "sweep.schema.json").read_text())
    assert published == json_schema.make_schema(), "run: sweep schema > sweeps/sweep.schema.json"
    jsonschema.Draft202012Validator.check_schema(published)
    short = {"pruner": "median", "training": {"lr_scaling": "none", "precision": 32}, "limits": {"wall_time": "2h"}}
    for path in (REPOSITORY / "sweeps").rglob("*.yaml"):
        jsonschema.validate(read_document(path).values, published)
        jsonschema.validate(read_document(path).values | short, published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(read_document(path).values | {"run_cap": 0}, published)


def test_plain_values_mean_what_they_do_to_wandb(read):
    texts = ["no", "On", "y", "010", "008", "0x1F", "1_000", "1:30", "None", "~", "1.", ".5", "-7", "=", "1.2.3", "0o7"]
    found = read(with_x(f"{{values: [{', '.join(texts)}, 1e-4, 3E6, 1.0e4, !!float 1e-5, 2024-01-01]}}"))
    theirs = ["=" if text == "=" else yaml.safe_load(text) for text in texts]
    assert repr(found.sweep.parameters["x"].values) == repr([*theirs, 1e-4, 3e6, 1e4, 1e-5, "2024-01-01"])


def test_anchors_and_json_escapes_give_the_plain_files_sweep(read):
    plain = read(f"{HEAD}parameters:\n  on: {{min: 1, max: 4}}\n  b: {{min: 1, max: 9}}\n  é: {{value: 🙂}}\n")
    shared = (
        f"common: &c {{min: 1, max: 4}}\n{HEAD}parameters:\n  on: *c\n  b: {{<<: *c, max: 9}}\n  é: {{value: 🙂}}\n"
    )
    as_json = json.dumps(plain.sweep.model_dump(mode="json", exclude={"nesting", "training"}))
    for other in (read(shared), read(as_json)):
        assert (other.sweep.fingerprint, other.warnings) == (plain.sweep.fingerprint, [])
    assert list(plain.sweep.parameters) == ["on", "b", "é"]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (
            f"{HEAD}{ONE}early_termination: {{}}",
            ":6: early_termination: unknown key, which is ignored. Did you mean 'ear",
        ),
        (f"{HEAD}{ONE}run_cap: 4", ":6: run_cap: this key is on line 3 too"),
        (f"{HEAD}{ONE}job: a", ":6: job: this is for W&B's own schedulers"),
        (
            HEAD.replace("loss", "loss, gaol: maximize") + ONE,
            "metric.gaol: unknown key, which is ignored. Did you mean",
        ),
        (HEAD.replace("loss", "loss, goal: max") + ONE, "minimized, as in W&B. Did you mean 'maximize'?"),
        (HEAD.replace("run_cap: 3\n", "") + ONE, "runs until it is stopped"),
        (
            with_x("{distribution: log_uniform, min: 1e-5, max: 0.1}"),
            "samples 1 to 1.105. For values from 1e-05 to 0.1",
        ),
        (with_x("{distribution: q_log_uniform, min: 32, max: 256}"), "use q_log_uniform_values"),
        (with_x("{distribution: q_uniform, min: 10, max: 100, q: 32}"), ":6: parameters.x: rounding to q, which is 32"),
        (with_x("{distribution: q_log_uniform_values, min: 1e-5, max: 3e-3}"), "always gives 0"),
        (with_x("{min: 0, max: 0.5}"), "Add `distribution: uniform`"),
        (with_x("{values: [a, b]}\n  y: {value: 1, when: {x: aa}}"), ":7: parameters.y.when.x: x is never 'aa'"),
        (
            f"{HEAD}{ONE}command: ['${{program}}', '${{arg}}']",
            "${arg} is not a macro, and is left out. Did you mean 'args'",
        ),
        (f"{HEAD}{ONE}command: ['${{program}}', '-c=${{args_json_file}}']", "Make it an item of its own"),
        (f"{HEAD}{ONE}training: {{precision: 16}}", "only a recipe uses this"),
        (with_x("{distribution: log_uniform, min: -9, max: 0}"), None),
        (with_x("{distribution: q_log_uniform, min: 0, max: 5}"), None),
        (with_x("{distribution: q_uniform, min: 0, max: 5}"), None),
        (HEAD.replace("loss", "loss, impute: best") + f"{ONE}controller: {{type: local}}\nkind: sweep", None),
    ],
)
def test_what_wandb_silently_gets_wrong_is_warned_of(read, text, warning):
    loaded = read(text)
    assert [warning in line for line in loaded.warnings] == ([True] if warning else []), loaded.warnings
    assert loaded.sweep.metric.goal == "minimize"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_x("{min: 2, max: 2}"), ":6: parameters.x.min: min (2) must be below max"),
        (with_x("{min: 1, max: 9, q: 2}"), ":6: parameters.x.q: int_uniform does not take q. Remove it, or set"),
        (with_x("{value: 1, desc: text}"), ":6: parameters.x.desc: unknown key"),
        (with_x("{distribution: int_uniform, min: 1.0, max: 3}"), "needs whole numbers"),
        (with_x("{mu: 0, sigma: 1}"), "as in distribution: normal"),
        (with_x("{distribution: normal, sigma: -1}"), ":6: parameters.x.sigma: "),
        (with_x("{distribution: categorical, values: [1], probabilities: [1]}"), "categorical does not take prob"),
        (with_x("{values: [1, 2], probabilities: [0.5, 0.4]}"), "add up to 1, not 0.9"),
        (with_x("{values: [1, 2], probabilities: [1]}"), "one for each of the 2 values"),
        (with_x("{values: 3}"), ":6: parameters.x.values: this must be a valid list"),
        (with_x("{values: [1, .inf]}"), 'Write it in quotes, as "inf"'),
        (with_x("3"), "Write {value: 3}."),
        (with_x("{distribution: q_beta, q: 0}"), ":6: parameters.x.q: this must be above 0"),
        (with_x("{distribution: log_uniform, min: 1, max: 1000}"), "for values, use log_uniform_values"),
        (with_x("{distribution: loguniform, min: 1, max: 2}"), "Did you mean 'log_uniform'?"),
        (with_x("\n    parameters:\n      y: {min: 1}"), ":8: parameters.x.y.max: uniform needs max"),
        (with_x("{parameters: {y: {value: 1}}, value: 2}"), "a group holds nothing but"),
        (with_x("{min: 0.0, max: 1.0}", HEAD.replace("random", "grid")), ":6: parameters.x: a grid needs a list"),
        (with_x("{value: 1}", HEAD.replace("random", "bayes")), ":2: method: every parameter is a constant"),
        (f"method: bayes\n{ONE}", ":1: method: this needs a metric"),
        (f"method: custom\n{ONE}", ":1: method: a search of your own"),
        (
            f"method: grid\n{ONE}early_terminate: {{type: hyperband, min_iter: 1}}",
            ":3: early_terminate: this needs a m",
        ),
        (f"{HEAD}{ONE}early_terminate: {{type: hyperband, min_iter: 5, max_iter: 50}}", "max_iter needs s"),
        (f"{HEAD}{ONE}early_terminate: {{type: hyperband, max_iter: 2, s: 2}}", "this gives no band"),
        (f"{HEAD}{ONE}early_terminate: {{type: hyperband, max_iter: 27, s: 2.0}}", ":6: early_terminate.s: "),
        (f"{HEAD}{ONE}pruner: medain", "Did you mean 'median'?"),
        (f"{HEAD}{ONE}pruner: percentile", "needs percentile"),
        (f"{HEAD}{ONE}pruner: {{name: median, patience: 1}}", ":6: pruner.patience: the median pruner does not take"),
        (with_x("{value: 1, when: {y: 1}}"), ":6: parameters.x.when.y: there is no such parameter"),
        (with_x("{value: 1, when: {y: 1}}\n  y: {value: 1, when: {x: 1}}"), "depend on each other"),
    ],
)
def test_what_wandbs_engine_refuses_is_refused_with_its_line(read, text, message):
    with pytest.raises(InputError) as raised:
        read(text)
    assert message in str(raised.value)


def test_a_flag_supplies_what_to_run_and_a_pinned_parameter_keeps_its_condition(read):
    text = "method: grid\nmetric: {name: v}\nparameters: {a: {values: [x, z]}, b: {values: [1, 2], when: {a: z}}}"
    assert not read(text).sweep.is_runnable and read(text, program="t.py").sweep.is_runnable
    sweep = read(f"program: t.py\n{text}", "training.budget.updates=1", "b=7", recipe="m:f").sweep
    assert (sweep.program, sweep.recipe) == (None, "m:f")
    assert [sweep.sample(number) for number in range(sweep.trial_limit)] == [{"a": "x"}, {"a": "z", "b": 7}]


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
    sweep = read(f"{HEAD}parameters: {{{values}, opt: {{parameters: {{to: {{value: [1.0, null]}}}}}}}}").sweep
    assert command.command_line([item], sweep.program, sweep.program_config(sweep.sample(0)), "config.json") == words
