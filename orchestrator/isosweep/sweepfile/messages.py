"""pydantic's errors, reworded to say the fix."""

import re

from pydantic_core import ErrorDetails

from isosweep.errors import suggest
from isosweep.sweepfile.document import Location
from isosweep.sweepfile.leniency import TOP_KEYS

_EXAMPLES = {
    "method": "method: bayes",
    "metric.name": "name: val_loss",
    "pruner.name": "name: median",
    "parameters": "parameters: {lr: {min: 1e-4, max: 1e-2}}",
    "early_terminate.type": "type: hyperband",
}


def _is_stray(name: str | int, given: object) -> bool:
    return name in TOP_KEYS and not isinstance(given, dict)


def explain(error: ErrorDetails) -> tuple[Location, str]:
    location, context, given = error["loc"], error.get("ctx", {}), error["input"]
    match error["type"]:
        case "mistake" if len(location) == 2 and location[0] == "parameters" and _is_stray(location[1], given):
            return location, f"{context['message']} If this is the sweep's own {location[1]}, unindent it."
        case "mistake":
            return (*location, *context["below"]), context["message"]
        case "missing":
            example = _EXAMPLES.get(".".join(map(str, location)))
            return location, f"this key is missing. Add it{f', as in `{example}`' if example else ''}."
        case "literal_error" if (location, given) == (("method",), "custom"):
            return location, "a search of your own, or of several metrics, is not supported. Use bayes, or random."
        case "literal_error":
            allowed = re.findall(r"'(.*?)'", context["expected"])
            return location, f"{given!r} is not allowed. {suggest(given, allowed)}"
        case "list_type" if location == ("command",):
            return location, 'this must be a list with an item per argument, as in [python, train.py, "${args}"].'
        case "value_error":
            return location, f"{context['error']}."
    need = re.sub(r"^\w+ should", "this must", error["msg"]).replace(" after validation", "")
    return location, f"{need}, but it is {repr(given)[:80]}."
