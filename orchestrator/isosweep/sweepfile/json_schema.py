"""Makes the JSON Schema of a sweep file, for editors, from the models that validate one.

pydantic's schema describes a `Sweep` as it is after loading, so it is widened here to the forms that a file may use.
After a change to any model, run `sweep schema > sweeps/sweep.schema.json`.
"""

import json
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema

from isosweep.sweepfile.checks import IGNORED_METRIC_KEYS, IGNORED_TOP_LEVEL_KEYS, WANDB_LAUNCH_KEYS
from isosweep.sweepfile.parameters import DistributionName, distribution_keys
from isosweep.sweepfile.schema import Sweep

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_STANDARD_BOUND_NAMES = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


def make_schema() -> dict[str, Any]:
    """Return the JSON Schema of a sweep file."""
    schema = Sweep.model_json_schema(schema_generator=_UntitledFieldsGenerator)
    sections = schema.pop("$defs")
    del schema["properties"]["nesting"], schema["properties"]["floats"]  # The loader fills in these, and the name.
    schema["required"].remove("name")

    _allow_ignored_keys(schema, (*IGNORED_TOP_LEVEL_KEYS, *WANDB_LAUNCH_KEYS))
    _allow_ignored_keys(sections["Metric"], IGNORED_METRIC_KEYS)
    _allow_shorthands(sections)
    for key in ("not_secret", "same_data"):
        schema["properties"][key]["type"] = ["array", "string"]
    sections["Parameter"] |= _distribution_rules()
    sections["Parameter"]["properties"]["parameters"] = {"$ref": "#/properties/parameters"}  # This makes it a group.

    whole = {"$schema": _DIALECT, **schema, "title": "isosweep sweep file", "$defs": sections}
    simplified: dict[str, Any] = _simplify(whole)
    return simplified


def as_text(schema: dict[str, Any]) -> str:
    """Return the schema as `sweep schema` prints it."""
    return json.dumps(schema, indent=2)


class _UntitledFieldsGenerator(GenerateJsonSchema):
    """Leaves out the fields' titles, which would only repeat their names."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _allow_ignored_keys(section: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        section["properties"][key] = {"description": f"{key} is a key of W&B's, which isosweep ignores."}


def _allow_shorthands(sections: dict[str, Any]) -> None:
    """Allow `precision: 16`, a pruner's `type` in place of its `name`, and a bare pruner, scaling rule or callback."""
    precision = sections["Training"]["properties"]["precision"]
    precision["enum"] += [16, 32, 64, "16", "32", "64", "bf16"]
    del precision["type"]

    pruner = sections["Pruner"]
    pruner["properties"]["type"] = pruner["properties"]["name"]
    del pruner["required"]

    for section_name, key in (("Pruner", "name"), ("LrScaling", "rule"), ("ClassSpec", "class_path")):
        long_form = sections[section_name]
        sections[section_name] = {"anyOf": [long_form["properties"][key], long_form]}


def _distribution_rules() -> dict[str, Any]:
    """Return the rules that say which keys a parameter needs and allows, for each distribution."""
    names_by_keys: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
    for name in get_args(DistributionName):
        required, optional = distribution_keys(name)
        keys = (tuple(sorted(required)), tuple(sorted(optional)))
        names_by_keys.setdefault(keys, []).append(name)

    rules = []
    for (required_keys, optional_keys), names in names_by_keys.items():
        allowed_keys = [*required_keys, *optional_keys, "distribution", "when"]
        rules.append(
            {
                "if": {"properties": {"distribution": {"enum": names}}, "required": ["distribution"]},
                "then": {"required": list(required_keys), "propertyNames": {"enum": allowed_keys}},
            }
        )
    sufficient_keys = (["distribution"], ["value"], ["values"], ["min", "max"], ["parameters"])
    return {"allOf": rules, "anyOf": [{"required": keys} for keys in sufficient_keys]}


def _simplify(node: Any) -> Any:
    """Return a schema with standard names for its bounds, no null or mapping defaults, and plain unions merged."""
    if isinstance(node, list):
        return [_simplify(item) for item in node]
    if not isinstance(node, dict):
        return node
    simplified = {_STANDARD_BOUND_NAMES.get(key, key): _simplify(value) for key, value in node.items()}
    if "default" in simplified and isinstance(simplified["default"], dict | None):
        del simplified["default"]
    options = simplified.get("anyOf", [])
    if options and all("type" in option and "enum" not in option for option in options):
        del simplified["anyOf"]
        return _merge_options(options) | simplified
    return simplified


def _merge_options(options: list[dict[str, Any]]) -> dict[str, Any]:
    """Return one schema with a list of types, in place of an `anyOf` such as a number or null."""
    merged: dict[str, Any] = {}
    types = []
    for option in options:
        merged |= option
        if isinstance(option["type"], list):
            types += option["type"]
        else:
            types.append(option["type"])
    merged["type"] = types
    return merged
