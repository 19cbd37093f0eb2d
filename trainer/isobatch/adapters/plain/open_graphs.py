"""Remembers the options of the calls that a backward pass may still reach, since it repeats their parts under one."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from isobatch.batches import containers
from isobatch.errors import UsageError
from isobatch.options import SplitOptions


@dataclass(eq=False)
class _Graph:
    options: SplitOptions
    number: int


class OpenGraphs:
    """Holds the options of each call since the last update, for as long as that call's graph lives."""

    def __init__(self) -> None:
        self._graphs: WeakSet[_Graph] = WeakSet()
        self._count = 0

    def add(self, output: Any, options: SplitOptions) -> None:
        """Take note of a call's output."""
        self._count += 1
        graph = _Graph(options, self._count)
        self._graphs.add(graph)
        for tensor in containers.tensors(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[__name__] = graph  # type: ignore[index]

    def clear(self) -> None:
        """Forget the calls so far, whose graphs a loop may keep in the losses that it has recorded."""
        self._graphs.clear()

    def shared_options(self) -> SplitOptions | None:
        """Return the latest call's options. Raises `UsageError` if those would repeat another call wrongly."""
        graphs = list(self._graphs)
        if len({(graph.options.randomness, graph.options.batch_norm_group) for graph in graphs}) > 1:
            raise UsageError(
                "Models that are trained together need the same `randomness` and `batch_norm_group`. Give "
                "fit_to_memory the same values for each."
            )
        return max(graphs, key=lambda graph: graph.number).options if graphs else None
