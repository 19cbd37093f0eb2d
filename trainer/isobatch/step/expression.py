"""Works out the whole batch's loss and logged values from those of its micro-batches.

An `Expression` is the arithmetic that a step did on scalars. Its leaves are the reductions from which that arithmetic
starts, such as a masked sum and the mask's count, and the plain numbers that it uses. Each leaf has a `Rule` by which
the micro-batches' values give the whole batch's. Doing the arithmetic again on the merged leaves then gives the whole
batch's results, and differentiating it gives the weight that each leaf's gradient must have.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isobatch.batches import containers
from isobatch.transfer import ToHost

LOSS_OUTPUT = ("loss",)
"""The key of the loss among an expression's outputs."""
OPAQUE_LEAF = "tensor"
"""The name of a leaf that no traced function returned."""


class Rule(Enum):
    """Says how a leaf's values in the micro-batches give its value in the whole batch."""

    SUM = auto()
    MEAN = auto()
    """A mean over what the reduction itself counted: its elements, or the weights of its targets."""
    ROW_MEAN = auto()
    CONSTANT = auto()
    MAX = auto()
    MIN = auto()
    COUNT = auto()
    """A Python number that adds up, such as `len(x)`."""
    INVERSE_COUNT = auto()


class Sample(NamedTuple):
    """Holds a leaf's value in one micro-batch."""

    value: float
    weight: float
    """The count that the reduction divided by, such as its elements or its targets' weights."""
    row_count: int


class Merged(NamedTuple):
    """Holds a leaf's value in the whole batch."""

    value: float
    total_weight: float
    """What a micro-batch's `gradient_weight` is divided by."""
    is_valid: bool = True
    """Whether the micro-batches' values agree with the leaf's rule."""


@dataclass(eq=False)
class Leaf:
    """Holds a scalar that was not computed from other scalars. It may have any of `rules`, the likeliest first."""

    name: str
    value: Tensor | float
    rules: tuple[Rule, ...]
    weight: Tensor | float = 1


@dataclass(eq=False)
class Operation:
    """Holds one call of a torch function on scalars. Its arguments have nodes in place of tensors and numbers."""

    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    stops_gradient: bool = False

    @property
    def name(self) -> str:
        """Return the function's name."""
        return self.function.__name__

    @cached_property
    def operands(self) -> "list[Leaf | Operation]":
        """Return the nodes among the arguments."""
        return list(containers.leaves(self.arguments, _is_node))


Node = Leaf | Operation


@dataclass
class Evaluation:
    """Holds what an expression gives for the whole batch."""

    outputs: dict[Hashable, float]
    coefficients: list[float] = field(default_factory=list)
    """For each leaf, the factor of `gradient_weight` times the leaf in a loss that has the whole batch's gradient."""


class Expression:
    """Holds the nodes from which one pass computed its `outputs`, in an order in which they can be computed again."""

    def __init__(self, outputs: Mapping[Hashable, Node]) -> None:
        self.outputs = dict(outputs)
        self.nodes = _in_dependency_order(list(outputs.values()))
        self.leaves = [node for node in self.nodes if isinstance(node, Leaf)]
        index = {node: place for place, node in enumerate(self.nodes)}
        structure = [
            node.name if isinstance(node, Leaf) else (node.name, *(index[operand] for operand in node.operands))
            for node in self.nodes
        ]
        self.signature: Hashable = (*structure, *((key, index[node]) for key, node in outputs.items()))
        """A value that is equal for two passes that did the same arithmetic, on any numbers and in any process."""

    @cached_property
    def leaves_of_loss(self) -> set[int]:
        """Return the indices of the leaves that the loss depends on."""
        loss = self.outputs.get(LOSS_OUTPUT)
        nodes = set() if loss is None else set(_in_dependency_order([loss]))
        return {index for index, leaf in enumerate(self.leaves) if leaf in nodes}

    @property
    def has_opaque_loss(self) -> bool:
        """Return whether the loss has a leaf whose making the trace could not see, such as a compiled model's."""
        return any(self.leaves[index].name == OPAQUE_LEAF for index in self.leaves_of_loss)

    def samples(self, row_count: int) -> list[Sample]:
        """Return each leaf's sample. This waits for the device, unless `move_leaves` has been called."""
        return [Sample(_number(leaf.value), _number(leaf.weight), row_count) for leaf in self.leaves]

    def move_leaves(self, to_host: ToHost) -> None:
        """Fetch the leaves' values and weights."""
        for leaf in self.leaves:
            leaf.value = to_host(leaf.value)
            leaf.weight = to_host(leaf.weight)

    def release_graph(self) -> None:
        """Let go of the autograd graph behind the leaves."""
        for leaf in self.leaves:
            if isinstance(leaf.value, Tensor):
                leaf.value = leaf.value.detach()

    def outputs_using(self, leaf_indices: Sequence[int]) -> list[Any]:
        """Return the keys of the outputs that depend on any of those leaves."""
        tainted: set[Node] = {self.leaves[index] for index in leaf_indices}
        for node in self.nodes:
            if isinstance(node, Operation) and not tainted.isdisjoint(node.operands):
                tainted.add(node)
        return [key for key, node in self.outputs.items() if node in tainted]

    def evaluate(self, merged: Sequence[Merged], with_coefficients: bool) -> Evaluation:
        """Do the arithmetic again on the whole batch's leaves, on the host and in float64."""
        leaf_values = [like(leaf.value, whole.value) for leaf, whole in zip(self.leaves, merged, strict=True)]
        values, derivatives = self.compute(leaf_values, with_coefficients, on_host=True)
        outputs = {key: torch.as_tensor(value, dtype=torch.float64).item() for key, value in values.items()}
        coefficients = []
        for derivative, whole in zip(derivatives, merged, strict=True):
            has_gradient = derivative is not None and whole.total_weight
            coefficients.append(float(derivative) / whole.total_weight if has_gradient else 0.0)
        return Evaluation(outputs, coefficients)

    def compute(
        self, leaf_values: Sequence[Any], with_derivatives: bool, on_host: bool
    ) -> tuple[dict[Hashable, Any], list[Any]]:
        """Return the outputs at these values of the leaves, and the loss's derivative by each leaf, or else None."""
        values: dict[Node, Any] = dict(zip(self.leaves, leaf_values, strict=True))
        with torch.set_grad_enabled(with_derivatives), torch.autocast("cpu", enabled=False):
            for value in leaf_values:
                if isinstance(value, Tensor) and value.is_floating_point():
                    value.requires_grad_(with_derivatives)
            for node in self.nodes:
                if isinstance(node, Operation):
                    values[node] = _repeat(node, values, on_host)
        outputs = {key: values[node] for key, node in self.outputs.items()}
        loss = outputs.get(LOSS_OUTPUT)
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
        return outputs, [getattr(value, "grad", None) for value in leaf_values]


def gradient_weight(rule: Rule, leaf: Leaf, row_count: int) -> Tensor | float:
    """Return the weight of a micro-batch's leaf in the whole batch's, before it is divided by the total."""
    if rule is Rule.SUM:
        return 1
    return leaf.weight if rule is Rule.MEAN else row_count


def merge(rule: Rule, samples: Sequence[Sample], scale: float = 1) -> Merged:
    """Return a leaf's value in the whole batch. With a `scale`, that batch is so many times as large as the samples."""
    values = [sample.value for sample in samples]
    total_rows = scale * sum(sample.row_count for sample in samples)
    if rule is Rule.SUM:
        return Merged(scale * sum(values), 1)
    if rule in (Rule.MAX, Rule.MIN):
        if any(map(math.isnan, values)):
            return Merged(math.nan, total_rows)
        return Merged(max(values) if rule is Rule.MAX else min(values), total_rows)
    if rule is Rule.COUNT:
        return Merged(scale * sum(values), total_rows, _are_plain_counts(values, samples))
    if rule is Rule.INVERSE_COUNT:
        if not all(value > 0 for value in values):
            return Merged(math.nan, total_rows, is_valid=False)
        counts = [1 / value for value in values]
        return Merged(1 / (scale * sum(counts)), total_rows, _are_plain_counts(counts, samples))

    is_constant = all(value == values[0] or math.isclose(value, values[0], rel_tol=1e-6) for value in values)
    if rule is Rule.CONSTANT and (is_constant or all(map(math.isnan, values))):
        return Merged(values[0], total_rows)
    weights = [sample.weight if rule is Rule.MEAN else sample.row_count for sample in samples]
    weighted = [value * weight for value, weight in zip(values, weights, strict=True) if weight]
    mean = sum(weighted) / sum(weights) if sum(weights) else math.nan
    return Merged(mean, scale * sum(weights), is_valid=rule is not Rule.CONSTANT)


def _number(value: Tensor | float) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _are_plain_counts(counts: Sequence[float], samples: Sequence[Sample]) -> bool:
    """Return whether the counts can be added. One that is 1 or less may come from `max(count, 1)` or an epsilon."""
    per_row = [count / sample.row_count for count, sample in zip(counts, samples, strict=True)]
    return all(count > 1 for count in counts) or all(math.isclose(ratio, per_row[0]) for ratio in per_row)


def like(original: Tensor | float, value: float) -> Any:
    """Return `value` as the same kind of thing as `original`: a tensor or a number, and whole or real."""
    if not isinstance(original, Tensor):
        is_whole = isinstance(original, int) and math.isfinite(value) and math.isclose(value, round(value))
        return round(value) if is_whole else value
    if original.is_floating_point() or not float(value).is_integer():
        return torch.full(original.shape, value, dtype=torch.float64, device="cpu")
    return torch.full(original.shape, int(value), dtype=original.dtype, device="cpu")


def _repeat(operation: Operation, values: Mapping[Node, Any], on_host: bool) -> Tensor:
    """Call the operation on its operands' values. They are copied, since it may work in place."""

    def value_of(node: Node) -> Any:
        value = values[node]
        return value.clone() if isinstance(value, Tensor) else value

    args, kwargs = containers.map_leaves(operation.arguments, value_of, _is_node)
    result: Tensor = operation.function(*args, **kwargs)
    if on_host:
        result = result.cpu()
    if result.is_floating_point():
        result = result.double()
    return result.detach() if operation.stops_gradient else result


def _is_node(value: Any) -> bool:
    return isinstance(value, Node)


def _in_dependency_order(outputs: list[Node]) -> list[Node]:
    """Return the outputs and all that they depend on, each after its operands. A long sum is too deep to recurse."""
    ordered: dict[Node, None] = {}
    stack = outputs[::-1]
    while stack:
        node = stack[-1]
        missing = (
            [operand for operand in node.operands if operand not in ordered] if isinstance(node, Operation) else []
        )
        if missing:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    return list(ordered)
