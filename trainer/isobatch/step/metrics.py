"""Computes what a torchmetric would have returned for the whole batch.

A metric's running state adds up over micro-batches by itself. What it returns for one step does not, since an F1 score
is no mean of F1 scores. So each call of a metric is repeated on a copy of it that sees only the current batch.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat
from isobatch.batches import containers
from isobatch.libraries import Metric, is_metric, metrics_among
from isobatch.patching import replaced
from isobatch.transfer import ToHost

MetricCall = tuple[str, int]
"""A metric's name in the module, and how many times the step had called that metric before."""


class BatchMetrics:
    """Tracks the calls of a module's torchmetrics over the micro-batches of one batch.

    Call `start_batch`, run each micro-batch inside `track_micro_batch`, and call `finish_batch`. After that,
    `whole_batch_result` has the results.
    """

    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}
        self._empty_copies: dict[str, Metric] = {}
        self._batch_copies: dict[MetricCall, Metric] = {}
        self._results: dict[MetricCall, Any] = {}
        self._call_counts: Counter[str] = Counter()
        self._is_split = False
        self._target_share = 1.0
        self._probability_flags: list[tuple[str, Tensor]] = []

    def find_metrics(self, layers: Mapping[str, nn.Module]) -> None:
        """Track the torchmetrics among `layers`, which are a module's submodules by name."""
        self._metrics = metrics_among(layers)

    @property
    def has_metrics(self) -> bool:
        """Return whether the module has any torchmetric."""
        return bool(self._metrics)

    def owns(self, name: str) -> bool:
        """Return whether `name` is that of a metric, or of one of a metric's running totals."""
        return name in self._metrics or name.rpartition(".")[0] in self._metrics

    def start_batch(self, is_split: bool) -> None:
        """Start a batch, or start it again. Unless it is split over micro-batches or ranks, no call is repeated."""
        self._is_split = is_split
        self._results = {}
        self._probability_flags = []
        if is_split:
            for name, metric in self._metrics.items():
                if name not in self._empty_copies:
                    self._empty_copies[name] = _empty_copy(metric)
        for batch_copy in self._batch_copies.values():
            batch_copy.reset()

    @contextmanager
    def track_micro_batch(self, target_share: float) -> Iterator[None]:
        """Record the block's calls of metrics. It runs one micro-batch, which has that share of the batch's targets."""
        self._call_counts.clear()
        self._target_share = target_share
        with ExitStack() as stack:
            for name, metric in self._metrics.items():
                stack.enter_context(metric.register_forward_hook(partial(self._record_call, name), with_kwargs=True))
                if is_metric(metric, "MeanMetric") and target_share != 1:
                    stack.enter_context(_before_updates(metric, partial(self._with_weight, metric)))
                elif self._is_split and _guesses_whether_logits(metric):
                    stack.enter_context(self._watch_predictions(name, metric))
            yield

    def find_call(self, value: Any) -> MetricCall | None:
        """Return the call that returned `value`, or the latest call of `value` if it is a metric. Otherwise None."""
        if is_metric(value):
            for name, metric in self._metrics.items():
                if metric is value:
                    return name, max(0, self._call_counts[name] - 1)
        elif value is not None:
            for call, result in self._results.items():
                if result is value:
                    return call
        return None

    def copy_states(self) -> dict[str, Tensor]:
        """Return a copy of the metrics' running totals, by the names of the metric and of the total."""
        states = {}
        for name, metric in self._metrics.items():
            for key, state in metric.metric_state.items():
                if isinstance(state, Tensor):
                    states[f"{name}.{key}"] = state.detach().clone()
        return states

    def keep_only_results(self, restore_states: Callable[[], None]) -> None:
        """Call a function that undoes the batch's calls of metrics, but keep what they returned, for logging."""
        restore_states()
        for (name, _), result in self._results.items():
            _compat.set_forward_result(self._metrics[name], result)

    def move_flags(self, to_host: ToHost) -> None:
        """Fetch what `prediction_kinds` reads."""
        self._probability_flags = [(name, to_host(flag)) for name, flag in self._probability_flags]

    def prediction_kinds(self) -> set[tuple[str, bool]]:
        """Return each classification metric's name, with whether it took a micro-batch's predictions for probabilities.

        Such a metric treats them as logits unless all lie between 0 and 1. If it did both, it erred on some part.
        """
        return {(name, bool(is_probability)) for name, is_probability in self._probability_flags}

    def calls_made(self) -> set[MetricCall]:
        """Return the calls that this rank has made in the current batch."""
        return set(self._results)

    def finish_batch(self, calls: set[MetricCall]) -> None:
        """Compute the whole batch's results. All ranks must pass the same calls, since torchmetrics syncs them."""
        if not self._is_split:
            return
        for call in sorted(calls):
            name, _ = call
            batch_copy: Metric = self._batch_copies.get(call, self._empty_copies[name])
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ``compute`` method")  # A rank with no rows never updated it.
                result = batch_copy.compute()
                batch_copy.reset()
            self._results[call] = result
            _compat.set_forward_result(self._metrics[name], result)  # Lightning logs this as the step's value.

    def whole_batch_result(self, call: MetricCall) -> tuple[Metric, Any]:
        """Return the metric that was called, and what that call would have returned for the whole batch."""
        name, _ = call
        return self._metrics[name], self._results.get(call)

    def _record_call(self, name: str, metric: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        """Keep a call's result, and repeat the call on the copy that sees only this batch. This is a forward hook."""
        call = (name, self._call_counts[name])
        self._call_counts[name] += 1
        self._results[call] = result
        if not self._is_split:
            return
        args, kwargs = containers.map_tensors((args, kwargs), Tensor.detach)
        if call not in self._batch_copies:
            self._batch_copies[call] = self._empty_copies[name].clone()
        self._batch_copies[call].update(*args, **self._with_weight(metric, args, kwargs))

    def _watch_predictions(self, name: str, metric: Metric) -> AbstractContextManager[None]:
        """Record, during a block, whether the predictions that the metric is given could be probabilities."""

        def record(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
            predictions = args[0] if args else kwargs.get("preds")
            if isinstance(predictions, Tensor) and predictions.is_floating_point() and predictions.numel():
                self._probability_flags.append((name, ((predictions >= 0) & (predictions <= 1)).all()))
            return kwargs

        return _before_updates(metric, record)

    def _with_weight(self, metric: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return `kwargs`, with the micro-batch's share as the weight if a `MeanMetric` is given just one scalar.

        That scalar is a mean, such as the loss. Without a weight, a small micro-batch would count like a large one.
        """
        values = [*args, *kwargs.values()]
        if is_metric(metric, "MeanMetric") and len(values) == 1 and torch.as_tensor(values[0]).ndim == 0:
            return kwargs | {"weight": self._target_share}
        return kwargs


def _before_updates(metric: Metric, new_kwargs: Callable[..., dict[str, Any]]) -> AbstractContextManager[None]:
    """Give the metric's `update` the keyword arguments that `new_kwargs(args, kwargs)` returns, during a block."""
    update = metric.update
    return replaced(metric, "update", lambda *args, **kwargs: update(*args, **new_kwargs(args, kwargs)))


def _guesses_whether_logits(metric: Metric) -> bool:
    return any(base.__module__.startswith("torchmetrics.classification") for base in type(metric).__mro__)


def _empty_copy(metric: Metric) -> Metric:
    """Return a copy of the metric that has seen no data."""
    # A cached result may have a graph, which deepcopy refuses, so its memo is given a detached copy to use.
    memo = {}
    for module in metric.modules():
        for tensor in containers.tensors(list(vars(module).values())):
            if tensor.grad_fn:
                memo[id(tensor)] = tensor.detach().clone()
    empty = copy.deepcopy(metric, memo)
    empty.reset()
    return empty
