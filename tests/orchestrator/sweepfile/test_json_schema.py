"""Tests the JSON Schema for editors against the loader."""

import csv
import json

import jsonschema
import pytest

from isosweep.errors import InputError
from isosweep.sweepfile import json_schema
from isosweep.sweepfile.loader import load
from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.yaml_reader import read_document
from support.paths import REPOSITORY, public_data


def test_public_files_are_accepted_or_refused_as_by_wandb_and_the_json_schema_agrees():
    folder = public_data("wandb-sweeps")
    schema = jsonschema.Draft202012Validator(json_schema.make_schema())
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
