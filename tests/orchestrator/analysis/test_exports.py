"""Checks what `trials --csv` and `best --yaml` write."""

import csv
import io

import pytest

from isosweep.analysis import exports
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.loader import load
from support.service import sweep


def test_no_cell_is_a_formula_and_numbers_stay_numbers():
    params = {"=name": "=1+1", "a": " @x", "b": "-2", "c": -2.5e-7, "state": 'é,"\n', "d": ["=1"], "e": "\t=1"}
    trial = TrialRecord(number=0, state="failed", params=params, agent="+a", error="-b", metrics={"c": 1})
    data = exports.as_csv([trial])
    (row,) = csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))
    assert data.startswith(b"\xef\xbb\xbf") and (row["state"], row["params.state"]) == ("failed", 'é,"\n')
    texts = [row[name] for name in ("'=name", "a", "b", "e", "agent", "error")]
    assert texts == ["'=1+1", "' @x", "'-2", "'\t=1", "'+a", "'-b"]
    assert (float(row["c"]), float(row["metrics.c"]), row["d"], row["value"]) == (-2.5e-7, 1, '["=1"]', "")


@pytest.mark.parametrize(
    "keys", [{}, {"recipe": None, "program": "t.py", "nesting": {"g.x": ["g", "x"]}, "floats": {"whole": [3.0]}}]
)
def test_the_best_trials_file_loads_as_that_trial(keys, tmp_path):
    texts = ["1e-4", "no", "null", "true", "", "0x1f", "a: b # c", "é\n", "${envvar:X}", "2026-01-01", "e5", "inf"]
    params = {"g.x": 0.1 + 0.2, "tiny": 1e-7, "none": None, "whole": 3.0, "map": {"1": [True, "on"]}}
    params |= {f"text{n}": text for n, text in enumerate(texts)}
    parameters = {name: {"values": [value, 9]} for name, value in params.items()}
    pruned = {"pruner": "median", "limits": {"trial_time": 5}, "seed": 7}
    spec = sweep(parameters=parameters, metric={"name": "v", "goal": "maximize", "target": 1}, **pruned, **keys)
    file = tmp_path / "best.yaml"
    file.write_text(exports.as_sweep_file(spec, TrialRecord(number=4, state="complete", params=params, value=1)))
    again = load(file).sweep
    assert repr(sorted(again.sample(0).items())) == repr(sorted(params.items()))
    assert (again.seed, again.training, again.nesting, again.trial_limit) == (7, spec.training, spec.nesting, 1)
    assert (again.objective.goal, again.pruner, again.limits.trial_time) == ("maximize", None, None)
