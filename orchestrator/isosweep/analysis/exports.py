"""Writes trials as CSV for a spreadsheet, and one trial as a sweep file."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from isosweep.analysis.params import BatchAndLrParams
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.fields import MAX_NAME
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.sweepfile.sections import LrScaling

_FIRST_FIELDS = ("number", "state", "value")
_PREFIXED_FIELDS = ("budget", "seed")
"""The trial's fields whose headings get a prefix, because parameters often have the same names."""
_FIELD_HEADINGS = [name for name in TrialRecord.model_fields if name not in (*_PREFIXED_FIELDS, "packages")]
_FORMULA_PREFIXES = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")
"""The first characters that make a spreadsheet run a cell. The last four are full-width forms of the first four."""
_KEYS_OF_A_TRIAL = {"entity", "project", "recipe", "program", "command", "metric", "seed", "training", "limits"}
"""The keys of a sweep file that say how a trial runs, and not how trials are chosen."""
_YAML_BOOLEANS = ("y", "n", "yes", "no", "on", "off")
"""The words that YAML 1.1 reads as booleans. ruamel.yaml writes YAML 1.2, and would not quote them."""


def as_table(trials: Sequence[TrialRecord]) -> tuple[list[str], list[list[Any]]]:
    """Return headings and a row for each trial, with a column for each field, parameter, metric and package."""
    other_fields = [name for name in _FIELD_HEADINGS if name not in (*_FIRST_FIELDS, "params", "metrics")]
    param_names = list(dict.fromkeys(name for trial in trials for name in trial.params))
    metric_names = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    package_names = sorted({name for trial in trials for name in trial.packages or {}})
    headings = [
        *_FIRST_FIELDS,
        *(_param_heading(name) for name in param_names),
        *other_fields,
        *(f"trial.{name}" for name in _PREFIXED_FIELDS),
        *(f"metrics.{name}" for name in metric_names),
        *(f"packages.{name}" for name in package_names),
    ]
    rows = []
    for trial in trials:
        fields = dict(trial) | {"error": trial.reason}
        row = [
            *(fields[name] for name in _FIRST_FIELDS),
            *(trial.params.get(name) for name in param_names),
            *(fields[name] for name in (*other_fields, *_PREFIXED_FIELDS)),
            *(trial.metrics.get(name) for name in metric_names),
            *((trial.packages or {}).get(name) for name in package_names),
        ]
        rows.append(row)
    return headings, rows


def as_csv(trials: Sequence[TrialRecord]) -> bytes:
    """Return the table as CSV. Unless it is ASCII, it starts with the byte-order mark that Excel needs for UTF-8."""
    headings, rows = as_table(trials)
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
    for row in (headings, *rows):
        writer.writerow(_safe_cell(value) for value in row)
    text = stream.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "replace")


def as_sweep_file(sweep: Sweep, trial: TrialRecord) -> str:
    """Return a sweep file that repeats one trial."""
    description = f"Trial {trial.number} of {sweep.name}, which gave {sweep.objective.name} {trial.value}."
    return _one_run_file(sweep.for_trial(trial.budget), trial.params, description)


def as_sweep_file_for_budget(
    names: BatchAndLrParams, trial: TrialRecord, budget: float, batch: float | None, lr: float | None
) -> str:
    """Return a sweep file for a trial's settings at another budget, with that batch and applied rate if given."""
    sweep = names.sweep.for_trial(budget)
    params = dict(trial.params)
    if names.budget_name is not None:
        params[names.budget_name] = int(budget) if budget % 1 == 0 else budget
    description = f"Trial {trial.number} of {sweep.name}, for {names.describe_budget(budget)}"
    if batch is None or lr is None:
        return _one_run_file(sweep, params, f"{description}. Its batch and rate were chosen at another budget.")

    params |= {str(names.batch_name): batch, str(names.lr_name): lr}
    if names.is_lr_scaled:
        sweep = sweep.model_copy(update={"training": sweep.training.model_copy(update={"lr_scaling": LrScaling()})})
    return _one_run_file(sweep, params, f"{description}, with the batch and rate that were fitted for that.")


def _one_run_file(sweep: Sweep, params: Params, description: str) -> str:
    """Return a sweep file for a grid of one cell, with nothing that could cut it short."""
    kept = sweep.model_dump(mode="json", include=_KEYS_OF_A_TRIAL, exclude_defaults=True)
    limits = kept.pop("limits", {})
    if limits.get("stall_time"):
        kept["limits"] = {"stall_time": limits["stall_time"]}
    if "metric" in kept:
        kept["metric"].pop("target", None)

    suffix = "-best"
    written = params if sweep.recipe else params | sweep.as_written(params)
    constants = {name: {"value": value} for name, value in written.items()}
    document = {
        "name": sweep.name[: MAX_NAME - len(suffix)] + suffix,
        "method": "grid",
        "description": description,
        **kept,
        "seed": sweep.seed,
        "parameters": sweep.grouped(constants, under=["parameters"]),
    }
    yaml = YAML()
    yaml.width = 4096
    stream = io.StringIO()
    yaml.dump(_quote_ambiguous_text(document), stream)
    return stream.getvalue()


def _param_heading(name: str) -> str:
    """Return a parameter's heading, which gets a prefix if its name could be taken for another column's."""
    if name in _FIELD_HEADINGS or name.startswith(
        ("params.", "metrics.", "packages.", *(f"trial.{field}" for field in _PREFIXED_FIELDS))
    ):
        return f"params.{name}"
    return name


def _safe_cell(value: Any) -> Any:
    """Return a value for a cell. An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(_FORMULA_PREFIXES) or value.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def _quote_ambiguous_text(value: Any) -> Any:
    """Return a copy in which each text that any version of YAML could take for something else will be quoted."""
    if isinstance(value, dict):
        return {_quote_ambiguous_text(key): _quote_ambiguous_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_quote_ambiguous_text(item) for item in value]
    if not isinstance(value, str):
        return value
    is_plain_word = value[:1].isalpha() and value.isascii() and value.lower() not in _YAML_BOOLEANS
    return value if is_plain_word else DoubleQuotedScalarString(value)
