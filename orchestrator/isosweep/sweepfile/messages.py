"""pydantic's errors, reworded to say the fix."""

import re

from pydantic_core import ErrorDetails

from isosweep.errors import suggest
from isosweep.sweepfile.document import Location

_EXAMPLES = {
    "recipe": "recipe: hubert, or recipe: package.module:function",
    "method": "method: bayes",
    "metric": "metric: {name: val_loss, goal: minimize}",
    "name": "name: val_loss",
    "parameters": "parameters: {lr: {min: 1e-4, max: 1e-2}}",
    "training": "training: {budget: {updates: 1000}}",
    "budget": "budget: {updates: 1000}",
    "type": "type: hyperband",
}


def explain(error: ErrorDetails) -> tuple[Location, str]:
    location, context, given = error["loc"], error.get("ctx", {}), error["input"]
    match error["type"]:
        case "mistake":
            return (*location, *context["below"]), context["message"]
        case "missing":
            example = _EXAMPLES.get(str(location[-1]))
            return location, f"this key is missing. Add it{f', as in `{example}`' if example else ''}."
        case "literal_error":
            allowed = re.findall(r"'(.*?)'", context["expected"])
            return location, f"{given!r} is not allowed. {suggest(given, allowed)}"
        case "value_error":
            return location, f"{context['error']}."
    need = re.sub(r"^\w+ should", "this must", error["msg"]).replace(" after validation", "")
    return location, f"{need}, but it is {repr(given)[:80]}."
