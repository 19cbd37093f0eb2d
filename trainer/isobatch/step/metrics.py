"""The value that a torchmetric would have returned for the whole batch.

A metric's running state adds up across micro-batches by itself. Its per-step result does not (an F1 score is no mean
of F1 scores), so each call is repeated on a twin that has seen only this batch.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torchmetrics import Metric


class BatchMetrics:
    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}
        self._twins: dict[str, Metric] = {}
        self._results: dict[str, Any] = {}
        self._is_split = False

    def find(self, layers: Mapping[str, nn.Module]) -> None:
        self._metrics = {name: layer for name, layer in layers.items() if isinstance(layer, Metric)}

    def begin(self, is_split: bool) -> None:
        """Start a batch, or start it again."""
        self._is_split = is_split
        self._results = {}
        for twin in self._twins.values():
            twin.reset()

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, metric in self._metrics.items():
                hooks.enter_context(metric.register_forward_hook(partial(self._repeat, name), with_kwargs=True))
            yield

    def name_of(self, value: Any) -> str | None:
        """The metric that `value` is, or whose latest result it is."""
        known = (*self._metrics.items(), *self._results.items())
        return next((name for name, item in known if item is value and value is not None), None)

    def called(self) -> set[str]:
        return set(self._results)

    def settle(self, names: set[str]) -> None:
        """Compute the whole batch's results. torchmetrics gathers across ranks, so all ranks pass the same names."""
        for name in sorted(names) if self._is_split else ():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank with no rows never updated it
                self._metrics[name]._forward_cache = self._twin(name).compute()

    def whole(self, name: str) -> tuple[Metric, Any]:
        """The metric, and its result for the settled batch."""
        return self._metrics[name], self._metrics[name]._forward_cache

    def _repeat(self, name: str, metric: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self._results[name] = result
        if self._is_split:
            self._twin(name).update(*args, **kwargs)

    def _twin(self, name: str) -> Metric:
        if name not in self._twins:
            self._twins[name] = self._metrics[name].clone()
            self._twins[name].reset()
        return self._twins[name]
