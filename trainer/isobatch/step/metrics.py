"""The value that a torchmetric would have returned for the whole batch.

A metric's running state adds up across micro-batches by itself. Its per-step result does not (an F1 score is no mean
of F1 scores), so each call is repeated on a twin that has seen only this batch.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric

from isobatch.batches import containers

Call = tuple[str, int]
"""A metric's attribute name, and how many times the step had called it before."""


class BatchMetrics:
    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}
        self._blanks: dict[str, Metric] = {}
        self._twins: dict[Call, Metric] = {}
        self._results: dict[Call, Any] = {}
        self._calls: Counter[str] = Counter()
        self._is_split = False
        self._share = 1.0

    def find(self, layers: Mapping[str, nn.Module]) -> None:
        self._metrics = {name: layer for name, layer in layers.items() if isinstance(layer, Metric)}

    @property
    def any(self) -> bool:
        return bool(self._metrics)

    def begin(self, is_split: bool) -> None:
        """Start a batch, or start it again."""
        self._is_split = is_split
        self._results = {}
        if is_split:
            self._blanks.update({name: _blank(m) for name, m in self._metrics.items() if name not in self._blanks})
        for twin in self._twins.values():
            twin.reset()

    @contextmanager
    def following(self, share: float) -> Iterator[None]:
        """For one micro-batch, which holds `share` of the batch's targets."""
        self._calls.clear()
        self._share = share
        with ExitStack() as hooks:
            for name, metric in self._metrics.items():
                hooks.enter_context(metric.register_forward_hook(partial(self._repeat, name), with_kwargs=True))
                if isinstance(metric, MeanMetric) and share != 1:
                    hooks.enter_context(self._weighing(metric))
            yield

    def call_of(self, value: Any) -> Call | None:
        """The call that returned `value`; or, if it is a metric, that metric's latest call."""
        if isinstance(value, Metric):
            names = (name for name, metric in self._metrics.items() if metric is value)
            return next(((name, max(0, self._calls[name] - 1)) for name in names), None)
        return next((call for call, result in self._results.items() if result is value and value is not None), None)

    def called(self) -> set[Call]:
        return set(self._results)

    def settle(self, calls: set[Call]) -> None:
        """Compute the whole batch's results. torchmetrics gathers across ranks, so all ranks pass the same calls."""
        for call in sorted(calls) if self._is_split else ():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank with no rows never updated it
                twin = self._twins.get(call, self._blanks[call[0]])
                self._results[call] = self._metrics[call[0]]._forward_cache = twin.compute()
                twin.reset()

    def whole(self, call: Call) -> tuple[Metric, Any]:
        """The metric, and that call's result for the settled batch."""
        return self._metrics[call[0]], self._results.get(call)

    def _repeat(self, name: str, metric: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        call = name, self._calls[name]
        self._calls[name] += 1
        self._results[call] = result
        if self._is_split:
            args, kwargs = containers.map_tensors((args, kwargs), Tensor.detach)
            if call not in self._twins:
                self._twins[call] = self._blanks[name].clone()
            self._twins[call].update(*args, **self._weighed(metric, args, kwargs))

    def _weighed(self, metric: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A MeanMetric that is fed each batch's mean would otherwise give a mean of the micro-batches' means."""
        values = [*args, *kwargs.values()]
        is_one_mean = isinstance(metric, MeanMetric) and len(values) == 1 and not torch.as_tensor(values[0]).ndim
        return {**kwargs, "weight": self._share} if is_one_mean else kwargs

    @contextmanager
    def _weighing(self, metric: Metric) -> Iterator[None]:
        plain = metric.update
        vars(metric)["update"] = lambda *args, **kwargs: plain(*args, **self._weighed(metric, args, kwargs))
        try:
            yield
        finally:
            vars(metric)["update"] = plain


def _blank(metric: Metric) -> Metric:
    """A copy with no state. Its cached results may have a graph, which cannot be copied."""
    held = (tensor for part in metric.modules() for tensor in containers.tensors(list(vars(part).values())))
    blank = copy.deepcopy(metric, {id(tensor): tensor.detach().clone() for tensor in held if tensor.grad_fn})
    blank.reset()
    return blank
