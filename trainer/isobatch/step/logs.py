"""`self.log` calls: held back in each micro-batch, then made once with the whole batch's values."""

import inspect
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from isobatch.batches.batch import LOSS, Counts
from isobatch.batches.containers import weighted_mean
from isobatch.step.loss import terms_of
from isobatch.step.metrics import BatchMetrics, Call

_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]
_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": sum, "max": max, "min": min}


@dataclass
class Entry:
    """One `self.log` call in one micro-batch."""

    name: str
    value: Any
    options: dict[str, Any]
    metric: Call | None = None
    """The torchmetric that was logged, or whose result was."""
    repeat: int = 0
    """How many calls with this name came before it in the micro-batch."""
    rows: int = 0
    targets: float = 0
    is_loss: bool = False
    share: Any = None
    """For a loss of several terms: this micro-batch's addend of the whole batch's value."""

    source: tuple[Tensor, int] | None = None
    """The tensor that was logged and its version then, by which to know it among those that the step returns."""

    def settle(self) -> None:
        """Leave only plain numbers, which are quick to merge and can be sent to another rank."""
        self.value, self.share = _number(self.value), _number(self.share)


@contextmanager
def captured(module: LightningModule, metrics: BatchMetrics) -> Iterator[list[Entry]]:
    entries: list[Entry] = []
    own, plain = vars(module).get("log"), module.log

    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        metric = metrics.call_of(value)
        is_number = isinstance(value, numbers.Number) or (isinstance(value, Tensor) and value.numel() == 1)
        if not is_number and metric is None:
            plain(name, value, *args, **kwargs)  # Lightning explains what is wrong with it
            return
        options = {**dict(zip(_OPTIONS, args, strict=False)), **kwargs}
        options.pop("sync_dist_group", None)
        source = (value, _version(value)) if isinstance(value, Tensor) else None
        entries.append(Entry(name, _plain(value) if is_number else None, options, metric, source=source))

    vars(module)["log"] = log
    try:
        yield entries
    finally:
        del vars(module)["log"]
        if own is not None:
            vars(module)["log"] = own


def weigh(entries: list[Entry], output: Any, rows: int, counts: Counts, totals: Counts) -> None:
    """Note what each logged mean is a mean over, and drop its graph."""
    terms, seen = terms_of(output), defaultdict[str, int](int)
    for entry in entries:
        entry.rows, entry.repeat = rows, seen[entry.name]
        seen[entry.name] += 1
        term = _term_of(entry, terms, counts)
        entry.is_loss = term is not None
        entry.targets = counts.get(term or LOSS, rows)
        if term == LOSS and LOSS not in counts and all(name in terms for name, count in counts.items() if count):
            entry.share = sum(_plain(terms[name]) * (count / totals[name]) for name, count in counts.items() if count)
        entry.source = None
        if entry.options.get("batch_size") is not None:
            entry.options["batch_size"] = float(entry.options["batch_size"])


def emit(module: LightningModule, entries: list[Entry], metrics: BatchMetrics, rank: int, world_size: int) -> None:
    """Log once for the whole batch. Every rank is given the entries of all ranks, and so logs the same."""
    for group in _groups(entries):
        first = group[0]
        options = {**first.options, "sync_dist": False, "rank_zero_only": False}
        reduction = _reduction(options.get("reduce_fx", "mean"))
        if first.metric is not None:
            metric, value = metrics.whole(first.metric)
            value = metric if first.value is None else value
            weight = sum(entry.options.get("batch_size") or entry.rows for entry in group)
        elif reduction == "mean":
            value, weight = _mean(group)
        else:
            value, weight = _REDUCTIONS[reduction](entry.value for entry in group), 1
        if world_size > 1 and first.value is not None and (options.get("on_epoch") or not module.trainer.training):
            # Lightning warns about an epoch value that it has not reduced itself, so it is given one that survives it.
            options["sync_dist"] = True
            value = value * 0 if reduction == "sum" and rank else value
        if weight:
            module.log(first.name, value, **{**options, "batch_size": int(weight) if weight % 1 == 0 else weight})


def is_averaged(entry: Entry) -> bool:
    """Whether it is a plain number that `emit` merges as a mean."""
    return entry.metric is None and _reduction(entry.options.get("reduce_fx", "mean")) == "mean"


def means(entries: list[Entry]) -> dict[str, float]:
    """What `emit` would log for those that it averages."""
    return {group[0].name: float(_mean(group)[0]) for group in _groups(list(filter(is_averaged, entries)))}


def _groups(entries: list[Entry]) -> list[list[Entry]]:
    groups: dict[tuple[str, int], list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[entry.name, entry.repeat].append(entry)
    return list(groups.values())


def _mean(group: list[Entry]) -> tuple[Any, float]:
    """The whole batch's mean, and its weight in the epoch's."""
    rows, targets = [entry.rows for entry in group], [entry.targets for entry in group]
    given = [entry.options.get("batch_size") for entry in group]
    weights, total = targets, sum(targets)
    if None not in given and given != targets:
        sizes = [size or 0 for size in given]
        if len(set(sizes)) == 1 and sizes[0] >= sum(rows) and sizes != rows:  # a constant, the loader's batch size
            total = sizes[0]
        elif not (group[0].is_loss and sizes == rows):
            weights, total = sizes, sum(sizes)
    if all(entry.share is not None for entry in group):
        return sum(entry.share for entry in group), total
    return weighted_mean([entry.value for entry in group], weights), total


def _term_of(entry: Entry, terms: Any, counts: Counts) -> str | None:
    """The loss term that a logged value is: one that the step also returned, or else one that it is named after."""
    words = f"_{entry.name.lower().replace('/', '_')}_"
    named = [name for name in sorted(counts, key=len, reverse=True) if name != LOSS and f"_{name.lower()}_" in words]
    logged = entry.source[0] if entry.source and _version(entry.source[0]) == entry.source[1] else None
    returned = [name for name in (*counts, LOSS) if logged is not None and terms.get(name) is logged]
    if LOSS in returned and not named:
        return LOSS
    return next(iter([*returned, *named]), LOSS if f"_{LOSS}_" in words else None)


def _reduction(reduce_fx: Any) -> str:
    name = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    return name if name in _REDUCTIONS else "mean"


def _plain(value: Any) -> Any:
    """A copy with no graph. Reading a GPU's value would wait for it, so that is left to the end of the step."""
    return value.detach().reshape(()).clone() if isinstance(value, Tensor) and not value.is_cpu else _number(value)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
