"""Trials as a table for a spreadsheet, and one trial as a sweep file."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.schema import MAX_NAME, Sweep

_FIRST, _NESTED = ("number", "state", "value"), ("params", "metrics")
_FORMULA = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")
_OF_A_TRIAL = {"entity", "project", "recipe", "program", "command", "metric", "seed", "training", "limits"}


def as_csv(trials: Sequence[TrialRecord]) -> bytes:
    """With a byte-order mark if it is not ASCII, since Excel reads UTF-8 only then."""
    rest = [name for name in TrialRecord.model_fields if name not in (*_FIRST, *_NESTED)]
    params, metrics = (list(dict.fromkeys(name for t in trials for name in getattr(t, part))) for part in _NESTED)
    clashes = {name for name in params if name in TrialRecord.model_fields or name.startswith(("params.", "metrics."))}
    headings = [*_FIRST, *("params." * (n in clashes) + n for n in params), *rest, *(f"metrics.{n}" for n in metrics)]
    table = csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(map(_cell, headings))
    for trial in trials:
        fields = dict(trial) | {"error": trial.reason}
        row = [*map(fields.get, _FIRST), *map(trial.params.get, params), *map(fields.get, rest)]
        table.writerow(map(_cell, [*row, *map(trial.metrics.get, metrics)]))
    return file.getvalue().encode("ascii" if file.getvalue().isascii() else "utf-8-sig", "replace")


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and (value.startswith(_FORMULA) or value.lstrip().startswith(_FORMULA))
    return f"'{value}" if is_formula else value


def as_sweep_file(sweep: Sweep, trial: TrialRecord) -> str:
    """A grid of one cell, with nothing that could cut it short."""
    kept = sweep.model_dump(mode="json", include=_OF_A_TRIAL, exclude_defaults=True)
    if stall_time := kept.pop("limits", {}).get("stall_time"):
        kept["limits"] = {"stall_time": stall_time}
    kept.get("metric", {}).pop("target", None)
    pinned = sweep.grouped({name: {"value": value} for name, value in trial.params.items()}, under=["parameters"])
    about = {"name": f"{sweep.name[: MAX_NAME - 5]}-best", "method": "grid"}
    about["description"] = f"Trial {trial.number} of {sweep.name}, which gave {sweep.objective.name} {trial.value}."
    yaml, file = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(_quoted(about | kept | {"seed": sweep.seed, "parameters": pinned}), file)
    return file.getvalue()


def _quoted(value: Any) -> Any:
    """Text that any version of YAML could take for something else goes in quotes."""
    if isinstance(value, dict):
        return {_quoted(key): _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_quoted, value))
    if not isinstance(value, str):
        return value
    is_word = value[:1].isalpha() and value.isascii() and value.lower() not in ("y", "n", "yes", "no", "on", "off")
    return value if is_word else DoubleQuotedScalarString(value)
