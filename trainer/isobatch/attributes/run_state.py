"""Tracks all that a run's own objects hold, and the variables that their code reaches, on any number of ranks."""

import hashlib
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from isobatch import rng
from isobatch.attributes.tracker import AttributeTracker
from isobatch.distributed import Ranks
from isobatch.step.outside_numbers import OutsideNumbers, Place

_LAYER = re.compile(r"\._modules\['(\w+)'\]")
"""The part of a path that leads to a layer, which people know by its name alone."""


class Variables:
    """Follows the global, enclosed and class variables that the user's code in some objects can reach."""

    def __init__(self, owners: Iterable[object], tracker: AttributeTracker) -> None:
        """The variables that hold containers or generators are given to `tracker`. This object keeps the numbers."""
        found = OutsideNumbers(owners)
        self._numbers = by_unique_name([(place.name, (place, value)) for place, value in found.read()])
        generators = {name: value for name, value in found.holders.items() if rng.is_generator(value)}
        tracker.track("variables", found.class_holders | generators, is_data=True)

    def changes(self) -> dict[str, Any]:
        """Return the numbers that have changed, by name."""
        present = {name: _read(place, first) for name, (place, first) in self._numbers.items()}
        return {name: value for name, value in present.items() if value != self._numbers[name][1]}

    def restore(self, changes: Mapping[str, Any]) -> None:
        """Set the numbers that `changes` returned."""
        for name in changes.keys() & self._numbers.keys():
            place, _ = self._numbers[name]
            place.write(changes[name])


def gather_states(own: dict[str, Any], unsaved: Sequence[str], ranks: Ranks) -> dict[str, Any]:
    """Return the state of each of the "ranks", or one if all are equal, and the paths that any has left "unsaved"."""
    all_unsaved = [_LAYER.sub(r".\1", path) for paths in ranks.gather(unsaved) for path in paths]
    is_shared = ranks.size == 1 or len(set(ranks.gather(_digest(own)))) == 1
    return {"ranks": [own] if is_shared else ranks.gather(own), "unsaved": list(dict.fromkeys(all_unsaved))}


def own_state(gathered: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Return this rank's part of what `gather_states` returned, which may have been on another number of ranks."""
    by_rank: list[dict[str, Any]] = gathered["ranks"]
    return by_rank[ranks.rank if len(by_rank) == ranks.size else 0]


def why_inexact(gathered: Mapping[str, Any], ranks: Ranks, is_complete: bool) -> list[str]:
    """Return the ways in which restored attributes fall short, in words. `is_complete` is what the tracker said."""
    if gathered["unsaved"]:
        return [f"its checkpoint could not hold {', '.join(gathered['unsaved'][:5])}"]
    if not is_complete:
        return ["some of its saved attributes belong to objects that this attempt has not made"]
    if len(gathered["ranks"]) not in (1, ranks.size):
        return ["its attributes differed between its ranks, and it now has another number of them"]
    return []


def by_unique_name(named: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the items by name. A name that has been used already gets a number."""
    counts: Counter[str] = Counter()
    items = {}
    for name, item in named:
        counts[name] += 1
        items[name if counts[name] == 1 else f"{name}#{counts[name]}"] = item
    return items


def _read(place: Place, default: Any) -> Any:
    """Return the number in that place, or `default` if it holds none any more."""
    try:
        value = place.read()
    except (LookupError, AttributeError, ValueError):
        return default
    return value if isinstance(value, int | float) else default


def _digest(state: dict[str, Any]) -> str:
    """Return a text that is equal on two ranks if their states are."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()
