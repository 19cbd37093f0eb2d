"""Holds back the `self.log` calls of each micro-batch, and then makes each call once, with the whole batch's value."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from isobatch import _compat
from isobatch.batches.batch import LOSS, TargetCounts
from isobatch.step.loss import loss_terms, weighted_mean
from isobatch.step.metrics import BatchMetrics, MetricCall
from isobatch.step.trace import Trace, outside_trace
from isobatch.transfer import ToHost

_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": sum, "max": max, "min": min}


@dataclass
class LogCall:
    """Holds one `self.log` call from one micro-batch. `assign_weights` fills in the fields from `occurrence` on."""

    name: str
    value: Any
    """The number or scalar tensor that was logged, or None if a torchmetric itself was."""
    options: dict[str, Any]
    """The call's other arguments, by name."""
    metric_call: MetricCall | None = None
    """The call of a torchmetric, if that metric or the call's result was logged."""
    logged_tensor: tuple[Tensor, int] | None = None
    """The tensor that was logged and its version at the time, by which to recognise it in the step's output."""
    node: Any = None
    """If the step was traced, the node of the value that was logged."""
    is_tensor: bool = False
    """Whether the value was a tensor. A plain number may be a time or a size of memory, which no two runs share."""
    occurrence: int = 0
    """How many earlier calls in the micro-batch logged the same name."""
    row_count: int = 0
    target_count: float = 0
    """How many targets the value is taken to be a mean over."""
    is_loss: bool = False
    """Whether the value is the loss or one of its terms."""
    weighted_loss: Any = None
    """If the value is a loss of several terms, what this micro-batch adds to the whole batch's loss."""

    def move_numbers(self, to_host: ToHost) -> None:
        """Fetch the tensors that `convert_to_numbers` reads."""
        self.value = to_host(self.value)
        self.weighted_loss = to_host(self.weighted_loss)
        if "batch_size" in self.options:
            self.options["batch_size"] = to_host(self.options["batch_size"])

    def convert_to_numbers(self) -> None:
        """Replace tensors with plain numbers, which are quick to merge and can be sent to another rank."""
        self.value = _to_number(self.value)
        self.weighted_loss = _to_number(self.weighted_loss)
        if self.options.get("batch_size") is not None:
            self.options["batch_size"] = float(self.options["batch_size"])


def record(
    calls: list[LogCall], metrics: BatchMetrics, trace: Trace | None, name: str, value: Any, options: dict[str, Any]
) -> bool:
    """Add a logged value to `calls`. Return False, and add nothing, unless it is a scalar or comes from a metric."""
    metric_call = metrics.find_call(value)
    is_number = isinstance(value, numbers.Number) or (isinstance(value, Tensor) and value.numel() == 1)
    if not is_number and metric_call is None:
        return False
    logged_tensor = (value, _compat.tensor_version(value)) if isinstance(value, Tensor) else None
    with outside_trace():
        node = trace.node_of(value) if trace is not None and trace.follows_scalars and metric_call is None else None
        number = _detached_copy(value) if is_number else None
    calls.append(LogCall(name, number, options, metric_call, logged_tensor, node, isinstance(value, Tensor)))
    return True


def assign_weights(
    calls: list[LogCall], output: Any, row_count: int, targets: TargetCounts, total_targets: TargetCounts
) -> None:
    """Record what each of a micro-batch's logged values is a mean over, and let go of its graph.

    `output` is what the step returned, `targets` are the micro-batch's counts, and `total_targets` the update's.
    """
    terms = loss_terms(output)
    occurrences: dict[str, int] = defaultdict(int)
    for call in calls:
        call.row_count = row_count
        call.occurrence = occurrences[call.name]
        occurrences[call.name] += 1
        term = _find_loss_term(call, terms, targets)
        call.is_loss = term is not None
        call.target_count = targets.get(term or LOSS, row_count)
        if term == LOSS and LOSS not in targets:
            call.weighted_loss = _weighted_sum_of_terms(terms, targets, total_targets)
        call.logged_tensor = None
        call.node = None
        if call.options.get("batch_size") is not None:
            call.options["batch_size"] = _detached_copy(call.options["batch_size"])


def log_merged(calls: list[LogCall], metrics: BatchMetrics, knows_rows: bool, log: Callable[..., None]) -> None:
    """Call `log(name, value, options)` once for each of the whole batch's values. `calls` are those of all ranks.

    Unless the batch's rows are known, it is left to the framework to find the batch's size.
    """
    for group in _group_calls(calls):
        first = group[0]
        options = dict(first.options)
        if first.metric_call is not None:
            metric, result = metrics.whole_batch_result(first.metric_call)
            value = metric if first.value is None else result
            weight = sum(call.options.get("batch_size") or call.row_count for call in group)
        else:
            value, weight = _value_and_weight(group)
        if weight:
            if knows_rows or options.get("batch_size") is not None:
                options["batch_size"] = int(weight) if weight % 1 == 0 else weight
            log(first.name, value, options)


def merged_values(calls: list[LogCall]) -> dict[str, float]:
    """Return what `log_merged` would log for the values that come from no torchmetric, by name."""
    for call in calls:
        call.convert_to_numbers()
    groups = _group_calls([call for call in calls if call.metric_call is None])
    return {group[0].name: float(_value_and_weight(group)[0]) for group in groups}


def _group_calls(calls: list[LogCall]) -> list[list[LogCall]]:
    """Group the calls that would have been one call if the batch had not been split."""
    groups: dict[tuple[str, int], list[LogCall]] = defaultdict(list)
    for call in calls:
        groups[call.name, call.occurrence].append(call)
    return list(groups.values())


def _value_and_weight(group: list[LogCall]) -> tuple[Any, float]:
    """Return the whole batch's value for one group of calls, and its weight in the epoch's mean."""
    reduction = reduction_name(group[0].options)
    if reduction != "mean":
        return _REDUCTIONS[reduction](call.value for call in group), 1
    weights, total_weight = _weights(group)
    if all(call.weighted_loss is not None for call in group):
        return sum(call.weighted_loss for call in group), total_weight
    return weighted_mean([call.value for call in group], weights), total_weight


def _weights(group: list[LogCall]) -> tuple[list[float], float]:
    """Return each micro-batch's weight in the batch's mean, and the batch's weight in the epoch's mean.

    The weights are the targets, unless the calls' `batch_size` says that the mean is over something else.
    """
    target_counts = [call.target_count for call in group]
    batch_sizes: list[Any] = [call.options.get("batch_size") for call in group]
    if None in batch_sizes or batch_sizes == target_counts:
        return target_counts, sum(target_counts)

    row_counts = [call.row_count for call in group]
    if batch_sizes == row_counts:
        if group[0].is_loss:  # Code often passes len(batch), but a loss is a mean over its targets all the same.
            return target_counts, sum(target_counts)
    elif len(set(batch_sizes)) == 1 and batch_sizes[0] >= sum(row_counts):
        return target_counts, batch_sizes[0]  # A constant, such as the loader's batch size, means the whole batch.
    return batch_sizes, sum(batch_sizes)


def _find_loss_term(call: LogCall, terms: Mapping[str, Any], targets: TargetCounts) -> str | None:
    """Return which term of the loss a logged value is, `LOSS` for the whole loss, or None if it is neither.

    A term that the step returned as the very same tensor comes first, and then one that the value is named after.
    """
    words = "_" + call.name.lower().replace("/", "_") + "_"
    longest_first = sorted(targets, key=len, reverse=True)
    same_name = [name for name in longest_first if name != LOSS and f"_{name.lower()}_" in words]

    same_tensor = []
    if call.logged_tensor is not None:
        tensor, version = call.logged_tensor
        is_unchanged = _compat.tensor_version(tensor) == version  # It is not after, say, `loss += penalty`.
        if is_unchanged:
            same_tensor = [name for name in (*targets, LOSS) if terms.get(name) is tensor]

    if LOSS in same_tensor and not same_name:
        return LOSS
    if same_tensor:
        return same_tensor[0]
    if same_name:
        return same_name[0]
    return LOSS if f"_{LOSS}_" in words else None


def _weighted_sum_of_terms(terms: Mapping[str, Any], targets: TargetCounts, total_targets: TargetCounts) -> Any:
    """Return what a micro-batch adds to a loss of several terms, or None if the step did not return them all."""
    names = [name for name, count in targets.items() if count]
    if not all(name in terms for name in names):
        return None
    return sum(_detached_copy(terms[name]) * (targets[name] / total_targets[name]) for name in names)


def reduction_name(options: dict[str, Any]) -> str:
    """Return "sum", "max", "min" or "mean" for a call's `reduce_fx`, which is a name or a function."""
    reduce_fx = options.get("reduce_fx", "mean")
    name = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    return name if name in _REDUCTIONS else "mean"


def _detached_copy(value: Any) -> Any:
    """Copy a scalar without its graph. One on a GPU stays there until the step ends, since reading it would wait."""
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.detach().reshape(()).clone()
    return _to_number(value)


def _to_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value
