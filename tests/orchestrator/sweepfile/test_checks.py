"""Tests the errors and warnings about a sweep file."""

import pytest

from isosweep.errors import InputError
from support.sweep_files import ONE_PARAMETER, PROGRAM_HEAD, RECIPE_FILE, with_x


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("method: random", "method: bayse", "s.yaml:2: method: 'bayse' is not allowed. Did you mean 'bayes'?"),
        ("method", "metod", "s.yaml:2: metod: unknown key, which is ignored. Did you mean 'method'?"),
        ("budget", "budgt", "s.yaml:13: training.budgt: unknown key. Did you mean 'budget'?"),
        ("run_cap: 5", "name: off", "s.yaml:4: name: this must be text, but YAML reads words such as on, off"),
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
        (RECIPE_FILE, "", "s.yaml:1: a sweep file holds keys"),
    ],
)
def test_an_error_gives_file_line_key_and_fix(read_sweep, old, new, message):
    with pytest.raises(InputError) as raised:
        read_sweep(RECIPE_FILE.replace(old, new))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (
            f"{PROGRAM_HEAD}{ONE_PARAMETER}early_termination: {{}}",
            ":6: early_termination: unknown key, which is ignored. Did you mean 'ear",
        ),
        (f"{PROGRAM_HEAD}{ONE_PARAMETER}run_cap: 4", ":6: run_cap: this key is on line 3 too"),
        (f"{PROGRAM_HEAD}{ONE_PARAMETER}full_trials: 4", "which is ignored. Put it under `limits`."),
        (f"{PROGRAM_HEAD}{ONE_PARAMETER}devices: 2", "which is ignored. Put it under `training`."),
        (f"{PROGRAM_HEAD}{ONE_PARAMETER}job: a", ":6: job: this is for W&B's own schedulers"),
        (
            PROGRAM_HEAD.replace("loss", "loss, gaol: maximize") + ONE_PARAMETER,
            "metric.gaol: unknown key, which is ignored. Did you mean",
        ),
        (
            PROGRAM_HEAD.replace("loss", "loss, goal: max") + ONE_PARAMETER,
            "minimized, as in W&B. Did you mean 'maximize'?",
        ),
        (PROGRAM_HEAD.replace("loss", "eval_accuracy") + ONE_PARAMETER, "so eval_accuracy is minimized"),
        (PROGRAM_HEAD.replace("loss", "val/F1") + ONE_PARAMETER, "add `goal: maximize`"),
        (PROGRAM_HEAD.replace("run_cap: 3\n", "") + ONE_PARAMETER, "runs until it is stopped"),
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
            f"{PROGRAM_HEAD}{ONE_PARAMETER}command: ['${{program}}', '${{arg}}']",
            "${arg} is not a macro, and is left out. Did you mean 'args'",
        ),
        (
            f"{PROGRAM_HEAD}{ONE_PARAMETER}command: ['${{program}}', '-c=${{args_json_file}}']",
            "Make it an item of its own",
        ),
        (f"{PROGRAM_HEAD}{ONE_PARAMETER}training: {{precision: 16}}", "only a recipe uses this"),
        (with_x("{distribution: log_uniform, min: -9, max: 0}"), None),
        (with_x("{distribution: q_log_uniform, min: 0, max: 5}"), None),
        (with_x("{distribution: q_uniform, min: 0, max: 5}"), None),
        (
            PROGRAM_HEAD.replace("loss", "loss, impute: best")
            + f"{ONE_PARAMETER}controller: {{type: local}}\nkind: sweep",
            None,
        ),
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
        (
            with_x("{min: 0.0, max: 1.0}", PROGRAM_HEAD.replace("random", "grid")),
            ":6: parameters.x: a grid needs a list",
        ),
        (with_x("{value: 1}", PROGRAM_HEAD.replace("random", "bayes")), ":2: method: every parameter is a constant"),
        (f"method: bayes\n{ONE_PARAMETER}", ":1: method: this needs a metric"),
        (f"method: custom\n{ONE_PARAMETER}", ":1: method: a search of your own"),
        (
            f"method: grid\n{ONE_PARAMETER}early_terminate: {{type: hyperband, min_iter: 1}}",
            ":3: early_terminate: this needs a m",
        ),
        (
            f"{PROGRAM_HEAD}{ONE_PARAMETER}early_terminate: {{type: hyperband, min_iter: 5, max_iter: 50}}",
            "max_iter needs s",
        ),
        (f"{PROGRAM_HEAD}{ONE_PARAMETER}early_terminate: {{type: hyperband, max_iter: 2, s: 2}}", "this gives no band"),
        (
            f"{PROGRAM_HEAD}{ONE_PARAMETER}early_terminate: {{type: hyperband, max_iter: 27, s: 2.0}}",
            ":6: early_terminate.s: ",
        ),
        (f"{PROGRAM_HEAD}{ONE_PARAMETER}pruner: medain", "Did you mean 'median'?"),
        (f"{PROGRAM_HEAD}{ONE_PARAMETER}pruner: percentile", "needs percentile"),
        (
            f"{PROGRAM_HEAD}{ONE_PARAMETER}pruner: {{name: median, patience: 1}}",
            ":6: pruner.patience: the median pruner does not take",
        ),
        (with_x("{value: 1, when: {y: 1}}"), ":6: parameters.x.when.y: there is no such parameter"),
        (with_x("{value: 1, when: {y: 1}}\n  y: {value: 1, when: {x: 1}}"), "depend on each other"),
    ],
)
def test_what_wandb_refuses_is_refused_with_its_line(read, text, message):
    with pytest.raises(InputError) as raised:
        read(text)
    assert message in str(raised.value)
