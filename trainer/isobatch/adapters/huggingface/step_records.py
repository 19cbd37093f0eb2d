"""Holds back what a step records on its `Trainer`, and then records it once, with the whole batch's values.

A subclass's `compute_loss` often calls `self.log`, appends a number to a list, or adds to a counter. The core treats
each of those as a logged value, so that checks leave no trace and the step can still run on micro-batches. Any other
change to the trainer is found by the core's snapshot, and the step then runs once, on the whole batch.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Trainer

from isobatch.patching import replaced

Path = tuple[Hashable, ...]
"""An attribute's name, and then the keys of the dicts inside it."""

_MODEL_ATTRIBUTES = {"model", "model_wrapped", "optimizer", "lr_scheduler"}
_DATA_ATTRIBUTES = {"train_dataset", "eval_dataset", "data_collator", "processing_class"}
_FRAMEWORK_ATTRIBUTES = {"accelerator", "args", "callback_handler", "isobatch_steps"}
_NOT_SEARCHED = _MODEL_ATTRIBUTES | _DATA_ATTRIBUTES | _FRAMEWORK_ATTRIBUTES
_MAX_DEPTH = 3
_MAX_KEYS = 200


def own_attributes(trainer: Trainer) -> dict[str, Any]:
    """Return the trainer's attributes in which a step may keep something."""
    return {name: value for name, value in vars(trainer).items() if name not in _NOT_SEARCHED}


class _Counter(int):
    """Stands in for a whole number during a pass, to tell `+=` from an assignment."""

    start: int

    @classmethod
    def of(cls, value: int, start: int) -> "_Counter":
        counter = cls(value)
        counter.start = start
        return counter

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return self.of(int(self) + other, self.start) if isinstance(other, int) else int(self) + other


class _Record(NamedTuple):
    """Says where a held number goes, and in what form."""

    action: str
    """One of "log", "append", "assign" and "assign list"."""
    path: Path
    start: int = 0
    """What the number is added to, if it is a counter's increase."""
    is_whole: bool = False
    dtype: torch.dtype | None = None
    """The type of the tensor that held the number, if one did."""


class StepRecords:
    """Gives the core a trainer's records as logged values."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._record: Callable[[str, Any, dict[str, Any]], bool] | None = None
        self._logs: dict[Any, dict[Any, Any]] = defaultdict(dict)
        """The whole batch's calls of `log` that are still to be made, by their order in the step."""
        self._log_count = 0
        self._is_discarding = False

    @contextmanager
    def capturing(self, record: Callable[[str, Any, dict[str, Any]], bool]) -> Iterator[None]:
        """Send what `hold_log` and `holding_back` find in the block to the core's `record`."""
        self._log_count = 0
        with replaced(self, "_record", record):
            yield

    def discarding(self) -> AbstractContextManager[None]:
        """Return a context whose steps record nothing, because they will be run again."""
        return replaced(self, "_is_discarding", True)

    def hold_log(self, logs: dict[str, Any]) -> bool:
        """Hand a call of the trainer's `log` to the core. Return False, and do nothing, if no step is running."""
        if self._record is None:
            return False
        for name, value in logs.items():
            if _is_number(value):
                self._hold("log", (self._log_count, name), value)
            elif not self._is_discarding:
                self._logs[self._log_count][name] = value
        self._log_count += 1
        return True

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Undo what a forward pass in the block records, and hand it to the core."""
        attributes = vars(self._trainer)
        own = own_attributes(self._trainer)
        numbers = {name: value for name, value in own.items() if type(value) is int}
        lists = {path: (items, len(items)) for path, items in _lists_in(own)}
        attributes.update({name: _Counter.of(value, value) for name, value in numbers.items()})
        try:
            yield
            self._hold_lists(lists)
            for name, start in numbers.items():
                value = attributes.get(name)
                if isinstance(value, _Counter) and value.start == start and value != start:
                    self._hold("assign", (name,), value)
        finally:
            for name, value in attributes.items():
                if isinstance(value, _Counter):
                    attributes[name] = numbers[name] if numbers.get(name) == value.start else int(value)

    def write(self, name: str, value: Any, options: dict[str, Any]) -> None:
        """Record a held number once, with the whole batch's value. Calls of `log` wait for `flush`."""
        if self._is_discarding:
            return
        record: _Record = options["record"]
        value = record.start + round(value) if record.is_whole else float(value)
        if record.dtype is not None:
            value = torch.tensor(value, dtype=record.dtype, device=self._trainer.args.device)
        if record.action == "log":
            self._logs[record.path[0]][record.path[1]] = value
            return
        holder = self._holder_of(record.path)
        key = record.path[-1]
        if record.action == "append":
            holder.setdefault(key, []).append(value)
        else:
            holder[key] = [value] if record.action == "assign list" else value

    def flush(self) -> None:
        """Make the batch's calls of `log`."""
        calls, self._logs = self._logs, defaultdict(dict)
        for _, logs in sorted(calls.items()):
            self._trainer.log(logs)

    def _hold_lists(self, earlier: dict[Path, tuple[list[Any], int]]) -> None:
        for path, items in list(_lists_in(own_attributes(self._trainer))):
            original, length = earlier.get(path, (None, 0))
            is_same_list = items is original
            added = items[length:] if is_same_list else list(items)
            if not added or not all(map(_is_number, added)) or (not is_same_list and len(added) > 1):
                continue
            for value in added:
                self._hold("append" if is_same_list else "assign list", path, value)
            if is_same_list:
                del items[length:]
            elif original is None:
                del self._holder_of(path)[path[-1]]
            else:
                self._holder_of(path)[path[-1]] = original

    def _hold(self, action: str, path: Path, value: Any) -> None:
        assert self._record is not None
        start = value.start if isinstance(value, _Counter) else 0
        dtype = value.dtype if isinstance(value, Tensor) else None
        is_whole = isinstance(value, int) or (dtype is not None and not dtype.is_floating_point)
        name = str(path[-1]) if action == "log" else ".".join(map(str, path))
        number = int(value) - start if isinstance(value, _Counter) else value
        self._record(name, number, {"record": _Record(action, path, start, is_whole, dtype)})

    def _holder_of(self, path: Path) -> dict[Any, Any]:
        holder: dict[Any, Any] = vars(self._trainer)
        for key in path[:-1]:
            holder = holder[key] if isinstance(holder, defaultdict) else holder.setdefault(key, {})
        return holder


def _lists_in(items: dict[Any, Any], path: Path = ()) -> Iterator[tuple[Path, list[Any]]]:
    for key, value in items.items():
        if type(value) is list:
            yield (*path, key), value
        elif isinstance(value, dict) and len(path) < _MAX_DEPTH and len(value) <= _MAX_KEYS:
            yield from _lists_in(value, (*path, key))


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and value.dtype != torch.bool
    return isinstance(value, int | float) and not isinstance(value, bool)
