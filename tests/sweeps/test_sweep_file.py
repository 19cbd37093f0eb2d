import json
import math
import statistics

import pytest

from isosweep.errors import InputError
from isosweep.sweepfile.loader import load
from isosweep.sweepfile.schema import Sweep
from support.paths import HUBERT, REPOSITORY

TEXT = """\
recipe: mine:build
method: random
metric: {name: val_loss, goal: minimize}
run_cap: 5
parameters:
  notional_batch: {distribution: q_log_uniform_values, min: 16, max: 128, q: 4}
  lr:
    distribution: log_uniform_values
    min: 1e-4
    max: 1e-2
  note: {value: café}
training:
  budget: {units: 4000}
"""


@pytest.fixture
def read(tmp_path):
    def read(text=TEXT, *settings):
        (tmp_path / "s.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load(tmp_path / "s.yaml", settings).sweep

    return read


@pytest.mark.parametrize("path", sorted((REPOSITORY / "sweeps").rglob("*.yaml")), ids=lambda path: path.stem)
def test_our_files_are_valid_and_survive_the_wire(path):
    loaded = load(path)
    assert loaded.warnings == []
    assert Sweep.model_validate_json(loaded.sweep.model_dump_json()).fingerprint == loaded.sweep.fingerprint


def test_samples_follow_their_distributions(read, tmp_path):
    sweep = read()
    samples = [sweep.sample(number) for number in range(2000)]
    assert sweep.name == f"{tmp_path.name}-s"
    quartiles = statistics.quantiles(math.log10(sample["lr"]) for sample in samples)
    assert quartiles == pytest.approx([-3.5, -3, -2.5], abs=0.07)
    assert {repr(sample["notional_batch"]) for sample in samples} == {str(size) for size in range(16, 129, 4)}


def test_a_grid_has_each_cell_once_in_wandbs_order(read):
    axes = "parameters: {b: {values: [x, y, x]}, a: {distribution: q_uniform, min: 1, max: 5, q: 2}}\n"
    sweep = read(f"recipe: m:f\nmethod: grid\nmetric: {{name: v}}\ntraining: {{budget: {{updates: 1}}}}\n{axes}")
    assert [tuple(sweep.sample(n).values()) for n in range(sweep.trial_limit)] == [
        ("x", 1),
        ("y", 1),
        ("x", 3),
        ("y", 3),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n  ", "\n\xa0\xa0"),
        f"---\n# a comment\n{TEXT}\n\n",
    ],
    ids=["crlf", "bom", "utf-16", "utf-16-le", "no-break spaces", "comments"],
)
def test_however_it_was_saved(read, saved):
    assert read(saved) == read()


def test_json_and_nested_groups(read):
    values = read().model_dump(mode="json")
    assert read(json.dumps(values, indent="\t")).fingerprint == read().fingerprint
    nested = read(TEXT.replace("note: {value: café}", "model: {parameters: {depth: {value: 3}}}"))
    assert nested.recipe_config(nested.sample(0) | {"notional_batch": 96, "lr": 1}) == {
        "model": {"depth": 3},
        "notional_batch": 96,
        "lr": 1,
        "seed": 0,
        "max_updates": 42,
    }


def test_set_pins_a_parameter_and_moves_no_other(read):
    pins = ["lr=3e-4", "a=null", "b=dir: #1", "c=[1, 2]", "d='007'", "e=2024-01-01", "training.budget.updates=4"]
    sweep = read(TEXT, *pins)
    pinned = {"lr": 3e-4, "a": None, "b": "dir: #1", "c": [1, 2], "d": "007", "e": "2024-01-01"}
    assert sweep.sample(3) == read().sample(3) | pinned
    assert sweep.training.max_updates(16) == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("method: random", "method: bayse", "s.yaml:2: method: 'bayse' is not allowed. Did you mean 'bayes'?"),
        ("method", "metod", "s.yaml:2: metod: unknown key, which is ignored. Did you mean 'method'?"),
        ("budget", "budgt", "s.yaml:13: training.budgt: unknown key. Did you mean 'budget'?"),
        ("run_cap: 5", "run_cap: 0", "s.yaml:4: run_cap: this must be greater than 0, but it is 0."),
        ("min: 1e-4", "min: 1", "s.yaml:9: parameters.lr.min: min (1) must be below max (0.01). Swap them"),
        ("min: 1e-4", "min: 0", "s.yaml:9: parameters.lr.min: a logarithmic range must start above 0"),
        ("min: 1e-4", "min: small", "s.yaml:9: parameters.lr.min: 'small' is not a number. Write one"),
        ("    max: 1e-2\n", "", "s.yaml:7: parameters.lr.max: log_uniform_values needs max. Add it."),
        ("{value: café}", "3", "s.yaml:11: parameters.note: a parameter needs a key for its value. Write {value: 3}."),
        ("min: 16", "min: 1", "s.yaml:6: parameters.notional_batch: this must be a number above 0, but it can be 0."),
        ("{units: 4000}", "{units: 1, updates: 1}", "s.yaml:13: training.budget: give either units"),
        ("budget: {units: 4000}", "devices: 1", "s.yaml:12: training.budget: a recipe needs this"),
        ("run_cap: 5", "program: train.py", "s.yaml:1: recipe: a trial runs either a recipe, or a program"),
        ("mine:build", "hubert", "s.yaml:11: parameters.note: the hubert recipe has no such parameter."),
        ("  budget", "\tbudget", "s.yaml:13: YAML does not allow tabs here. Use spaces."),
        ("goal: minimize}", "goal: minimize", "s.yaml:3: not valid YAML"),
        ("café", "${envvar:X}", "s.yaml:11: inside {...} or [...], a value that holds braces needs quotes"),
        (TEXT, "", "s.yaml:1: a sweep file holds keys"),
    ],
)
def test_a_mistake_gives_file_line_key_and_fix(read, old, new, message):
    with pytest.raises(InputError) as raised:
        read(TEXT.replace(old, new))
    assert message in str(raised.value)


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


def test_limits(read):
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))
    for text in (laughs, "a: &a [*a]", "a: " + "[" * 5000 + "]" * 5000, "#" * (2**20 + 1)):
        with pytest.raises(InputError, match="at most"):
            read(text)


def test_a_path_that_only_agents_know_still_counts_as_given():
    assert load(HUBERT, ["data.teacher=${envvar:TEACHER}", "data.teacher_layer=2"]).warnings == []
    with pytest.raises(InputError, match=r"needs data\.teacher"):
        load(HUBERT, ["data.teacher_layer=2"])
