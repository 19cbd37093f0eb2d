"""The JSON Schema of a sweep file, for editors. It is made from the models that validate one."""

import json
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema

from isosweep.sweepfile.checks import IDLE, LAUNCH_KEYS
from isosweep.sweepfile.parameters import Distribution, keys_of
from isosweep.sweepfile.schema import Sweep

_WIDTH = 120
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def make_schema() -> dict[str, Any]:
    schema = Sweep.model_json_schema(schema_generator=_Plain)
    models, top = schema.pop("$defs"), schema["properties"]
    del top["nesting"]
    schema["required"].remove("name")
    for keys, section in (((*IDLE[""], *LAUNCH_KEYS), schema), (IDLE["metric"], models["Metric"])):
        section["properties"] |= {key: {"description": "W&B's, and ignored."} for key in keys}
    models["Training"]["properties"]["precision"]["enum"] += [16, 32, 64, "16", "32", "64", "bf16"]
    del models["Training"]["properties"]["precision"]["type"], models["Pruner"]["required"]
    models["Pruner"]["properties"]["type"] = models["Pruner"]["properties"]["name"]
    for name, key in (("Pruner", "name"), ("LrScaling", "rule")):
        models[name] = {"anyOf": [models[name]["properties"][key], models[name]]}
    models["Parameter"] |= _by_distribution()
    models["Parameter"]["properties"]["parameters"] = {"$ref": "#/properties/parameters"}
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    tidied: dict[str, Any] = _tidied(draft | schema | {"title": "isosweep sweep file", "$defs": models})
    return tidied


def _by_distribution() -> dict[str, Any]:
    """Which keys go with which distribution."""
    kinds: dict[tuple[tuple[str, ...], ...], list[str]] = {}
    for kind in get_args(Distribution):
        kinds.setdefault(tuple(tuple(sorted(keys)) for keys in keys_of(kind)), []).append(kind)
    rules = [
        {
            "if": {"properties": {"distribution": {"enum": names}}, "required": ["distribution"]},
            "then": {"required": [*needed], "propertyNames": {"enum": [*needed, *optional, "distribution", "when"]}},
        }
        for (needed, optional), names in kinds.items()
    ]
    inferred = (["distribution"], ["value"], ["values"], ["min", "max"], ["parameters"])
    return {"allOf": rules, "anyOf": [{"required": keys} for keys in inferred]}


def _tidied(node: Any) -> Any:
    """With standard names for bounds, and an optional number's types in one list."""
    if isinstance(node, list):
        return [_tidied(item) for item in node]
    if not isinstance(node, dict):
        return node
    tidy = {_BOUNDS.get(key, key): _tidied(value) for key, value in node.items()}
    if tidy.get("default", 0) is None or isinstance(tidy.get("default"), dict):
        del tidy["default"]
    options = tidy.get("anyOf", [])
    if options and all("type" in option and "enum" not in option for option in options):
        types = [
            name
            for option in options
            for name in (option["type"] if isinstance(option["type"], list) else [option["type"]])
        ]
        merged = {key: value for option in tidy.pop("anyOf") for key, value in option.items()}
        return merged | {"type": types} | tidy
    return tidy


def as_text(node: Any, indent: str = "", before: int = 0) -> str:
    """JSON in which whatever fits on a line takes one."""
    flat, inner = json.dumps(node), f"{indent}  "
    if len(indent) + before + len(flat) < _WIDTH or not isinstance(node, dict | list):
        return flat
    if isinstance(node, list):
        is_flat = not any(isinstance(item, dict) for item in node)
        return flat if is_flat else "[\n" + ",\n".join(inner + as_text(item, inner) for item in node) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {as_text(value, inner, len(key) + 4)}" for key, value in node.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
