"""Makes a new sweep's parameters, with ranges that are centred on the script's defaults."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from isosweep.code.init.roles import Roles, is_positive
from isosweep.code.init.settings import Setting

_RATE_FACTOR = 10
_BATCH_FACTORS = (0.25, 0.5, 1, 2, 4)
_USUAL_RATE = 1e-3
_USUAL_BATCH = 32
_MAX_NAMES = 8


class Entry(NamedTuple):
    """Holds one line under `parameters`."""

    name: str
    spec: dict[str, Any]
    comment: str


def constant(name: str, value: Any, comment: str) -> Entry:
    """Return a parameter with one value."""
    return Entry(name, {"value": value}, comment)


def searched_parameters(roles: Roles, settings: Sequence[Setting]) -> tuple[list[Entry], list[str]]:
    """Return the rate and the batch, and sentences on what could not be told about them."""
    entries, doubts = [], []
    for meaning, found, make_spec in (
        ("learning rate", roles.rates, _rate_spec),
        ("batch", roles.batches, _batch_spec),
    ):
        if not found:
            doubts.append(f"No setting looks like the {meaning}. If one is, add it under `parameters`.")
            continue
        setting, *others = found
        comment = f"the {meaning}"
        if setting.default is None:
            doubts.append(f"{setting.name} has no default that could be read, so its range is a guess. Check it.")
        else:
            comment += f", {setting.default} in {setting.origin}"
        if others:
            comment += f"; it was preferred to {list_names([other.name for other in others])}"
        entries.append(Entry(setting.name, make_spec(setting), comment))
    if entries:
        return entries, doubts

    numbers = [setting.name for setting in settings if is_positive(setting.default)]
    hint = f" The script's numbers are {list_names(numbers)}." if numbers else ""
    doubt = f"No setting looks like the learning rate or the batch. Replace RENAME_ME with what to search.{hint}"
    return [Entry("RENAME_ME", _rate_spec(Setting("", None, "")), "an example, which the script does not have")], [
        doubt
    ]


def list_names(names: Sequence[str]) -> str:
    """Return the first few names, and how many more there are."""
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more


def _rate_spec(setting: Setting) -> dict[str, Any]:
    if setting.choices and all(map(is_positive, setting.choices)):
        return {"values": list(setting.choices)}
    centre = setting.default or _USUAL_RATE
    low, high = (float(f"{bound:.3g}") for bound in (centre / _RATE_FACTOR, centre * _RATE_FACTOR))
    return {"distribution": "log_uniform_values", "min": low, "max": high}


def _batch_spec(setting: Setting) -> dict[str, Any]:
    """Return the default times powers of two. A batch that is a list of sizes has all of them scaled together."""
    if setting.choices and all(map(is_positive, setting.choices)):
        return {"values": list(setting.choices)}
    is_list = isinstance(setting.default, list)
    sizes = setting.default if is_list else [setting.default or _USUAL_BATCH]
    smallest = min(2, *sizes)  # BatchNorm cannot train on one row.
    factors = [factor for factor in _BATCH_FACTORS if factor >= 1 or min(sizes) * factor >= smallest]
    batches = [[max(1, int(size * factor)) for size in sizes] for factor in factors]
    return {"values": batches if is_list else list(dict.fromkeys(batch[0] for batch in batches))}
