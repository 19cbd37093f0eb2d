"""Sweep files as text, for the tests to vary."""

RECIPE_FILE = """\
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
PROGRAM_HEAD = "program: train.py\nmethod: random\nrun_cap: 3\nmetric: {name: loss}\n"
ONE_PARAMETER = "parameters: {x: {values: [1, 2]}}\n"


def with_x(spec, head=PROGRAM_HEAD):
    """Return a program's sweep file whose only parameter is `x`, on line 6."""
    return f"{head}parameters:\n  x: {spec}\n"
