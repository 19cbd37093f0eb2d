"""Finds how long a program trains, from the names of its parameters and of the arguments in its command."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from isosweep.sweepfile.fields import is_number
from isosweep.sweepfile.schema import Params, Sweep

_LENGTH_NAME = re.compile(
    r"(?P<prefix>(?:max|maximum|total|train|training|num|number|of|nb|n)*)"
    r"(?P<unit>epochs?|steps|timesteps|iters?|iterations|updates|budget)(?:num|count)?"
)
_UNITS = {"epoch": "epoch", "step": "step", "timestep": "step", "iter": "iteration", "iteration": "iteration"}
_OTHER_GROUPS = re.compile(r"sched|warm|decay|early|patience|eval|valid|sampl|solver|callback|checkpoint|logg")
"""Matches a group whose epochs or steps are not those of the training, as in `scheduler.max_epochs`."""
_ARGUMENT = re.compile(
    r"(?<!\S)(?:[-+]{1,2}(?P<flag>[\w.-]+)(?:=|\s+)|(?P<key>[\w.-]+)=)"
    r"(?P<amount>-?\d[\d_]{0,15}(?:\.\d*)?(?:e\+?\d\d?)?)(?!\S)",
    re.ASCII,
)


class Length(NamedTuple):
    """Holds a setting that limits how long a trial trains."""

    name: str
    amount: float

    def __str__(self) -> str:
        """Return the length in words, as in "4 epochs"."""
        amount = f"{self.amount:,.10g}"
        unit = unit_of(self.name)
        if unit is None or unit == "budget":
            return f"{self.name} {amount}"
        return f"{amount} {unit}" if self.amount == 1 else f"{amount} {unit}s"


def unit_of(name: str) -> str | None:
    """Return what a setting of that name counts, such as "epoch" or "step", or None if it is no length of training."""
    match = _match(name)
    if match is None:
        return None
    unit = match["unit"].removesuffix("s")
    return _UNITS.get(unit, unit)


def find_budget_parameter(sweep: Sweep) -> str | None:
    """Return the parameter that says how long a program trains. A searched one comes before a constant."""
    names = []
    for name, parameter in sweep.parameters.items():
        is_switched_off = parameter.kind == "constant" and not (is_number(parameter.value) and parameter.value > 0)
        if unit_of(name) and not is_switched_off:  # Many scripts take `max_steps: -1` for no limit.
            names.append(name)
    in_command = [length.name for length in lengths_set(sweep, {})]
    likeliest = [name for name in _likeliest([*names, *in_command]) if name in names]
    return min(likeliest, key=lambda name: (name not in sweep.varied_parameters, len(name)), default=None)


def lengths_set(sweep: Sweep, params: Params) -> list[Length]:
    """Return the limits on a trial's training that its parameters and the sweep's command set, one for each unit."""
    command = " ".join(str(item) for item in sweep.command or ())
    amounts: dict[str, float] = {}
    for match in _ARGUMENT.finditer(command):
        amounts[match["flag"] or match["key"]] = float(match["amount"].replace("_", ""))
    amounts |= {name: value for name, value in params.items() if is_number(value)}
    names = _likeliest(name for name, amount in amounts.items() if unit_of(name) and amount > 0)
    by_unit = {unit_of(name): Length(name, amounts[name]) for name in names}
    return list(by_unit.values())


def _match(name: str) -> re.Match[str] | None:
    group, _, last_part = name.lower().rpartition(".")
    if _OTHER_GROUPS.search(group):
        return None
    return _LENGTH_NAME.fullmatch(re.sub(r"[-_ ]", "", last_part))


def _likeliest(names: Iterable[str]) -> list[str]:
    """Leave out names such as `n_steps`, which may count something else, if any other name leaves no doubt."""
    candidates = list(names)
    certain = [name for name in candidates if _is_certain(name)]
    return certain or candidates


def _is_certain(name: str) -> bool:
    match = _match(name)
    assert match is not None
    return unit_of(name) in ("epoch", "budget") or any(word in match["prefix"] for word in ("max", "total", "train"))
