"""Keys the random draws and groups BatchNorm during one run of a step, and records what each pass in it did."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from isobatch import _compat, batch_norm, dependence, rng
from isobatch.dependence import Dependence
from isobatch.randomness.draws import Draws, Part
from isobatch.step.trace import Trace

_plain_attention = nn.functional.scaled_dot_product_attention


@dataclass
class Observation:
    """Holds what one pass over some of the rows did, apart from its results."""

    part: Part
    code_paths: set[Hashable] = field(default_factory=set)
    shapes: dict[Hashable, tuple[int, ...]] = field(default_factory=dict)
    sorted_lengths: dict[Hashable, int] = field(default_factory=dict)
    mixing_batch_norm: str | None = None
    """A BatchNorm layer whose statistics would be other ones in the whole batch."""

    def add_trace(self, trace: Trace) -> None:
        """Keep what the trace saw, but none of its tensors."""
        self.code_paths = trace.code_paths
        self.shapes = trace.shapes
        self.sorted_lengths = trace.sorted_lengths

    def find_dependence(self) -> Dependence | None:
        """Return what shows, in this pass alone, that its result depends on the split."""
        if self.mixing_batch_norm is not None:
            return dependence.batch_norm(self.mixing_batch_norm)
        return dependence.UNKEYED_DRAW if self.part.has_unkeyed_draw else None


@dataclass
class Observer:
    """Holds the state of one run of a step, or of one check of a layer.

    A check keys every draw. With groups, it also normalises each row by itself in place of BatchNorm, since two groups
    may not fit together, and then only makes sure that the groups would be cut between rows.
    """

    layers: Mapping[str, nn.Module]
    device: torch.device
    randomness: str
    batch_norm_group: int | None
    statistics: dict[batch_norm.Call, batch_norm.GroupStatistics]
    """Receives the statistics of BatchNorm's groups."""
    on_fused_draw: Callable[[], None]
    """Is called when a check keeps off a GPU kernel that would have drawn its own dropout."""
    is_check: bool = False
    call_counts: Counter[Hashable] = field(default_factory=Counter)
    """How often each layer has drawn or normalised. Each part of a layer's rows must start from the same counts."""

    def __post_init__(self) -> None:
        self._draws = Draws(self._calling_layer, self.call_counts)
        self._names_by_id: dict[int, str] | None = None
        self._observation: Observation | None = None

    def for_check(self) -> "Observer":
        """Return an observer for a check that starts from here, and leaves this one as it is."""
        return replace(self, statistics={}, is_check=True, call_counts=self.call_counts.copy())

    @contextmanager
    def active(self) -> Iterator[None]:
        """Key the block's draws and group its BatchNorm, forward and backward."""
        with ExitStack() as stack:
            if self.is_check or self.randomness != "native":
                stack.enter_context(self._draws.active())
            if self.device.type == "cuda" and (self.is_check or self.randomness == "exact"):
                stack.enter_context(
                    _compat.replacing_functional("scaled_dot_product_attention", self._unfused_attention)
                )
                recurrent = [layer for layer in self.layers.values() if isinstance(layer, nn.RNNBase) and layer.dropout]
                stack.enter_context(_compat.intercept_calls(recurrent, self._call_without_cudnn))
            if self.batch_norm_group is not None:
                stack.enter_context(batch_norm.without_batch_counts(batch_norm.training_layers(self.layers.values())))
            if self.is_check or self.batch_norm_group is not None:
                stack.enter_context(_compat.replacing_functional("batch_norm", self._batch_norm))
            yield

    @contextmanager
    def running(self, part: Part) -> Iterator[Observation]:
        """Treat the block as a pass over that part of the rows."""
        observation = Observation(part)
        position = rng.python_and_numpy_position()
        self._observation = observation
        self._draws.part = part
        try:
            yield observation
        finally:
            self._observation = None
            self._draws.part = None
        if rng.python_and_numpy_position() != position:
            part.has_unkeyed_draw = True

    def _calling_layer(self) -> str:
        if self._names_by_id is None:
            self._names_by_id = {id(layer): name for name, layer in self.layers.items()}
        return _compat.calling_layer(self._names_by_id)

    def _unfused_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Stand in for `F.scaled_dot_product_attention`. With dropout, keep off kernels that draw their own mask."""
        if not dropout_p:
            return _plain_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)
        self.on_fused_draw()
        with sdpa_kernel(SDPBackend.MATH):
            return _plain_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)

    def _call_without_cudnn(self, layer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if layer.training:
            self.on_fused_draw()
        with torch.backends.cudnn.flags(enabled=False):
            return call(*args, **kwargs)

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """Stand in for `F.batch_norm`."""
        if not training:
            uses_cudnn = torch.backends.cudnn.enabled
            return torch.batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps, uses_cudnn)
        name = self._calling_layer()
        observation = self._observation
        is_grouped = self.batch_norm_group is not None and _compat.is_batch_norm(self.layers[name])
        if observation is not None and (not is_grouped or len(input) != len(observation.part.rows)):
            observation.mixing_batch_norm = observation.mixing_batch_norm or name
        if self.is_check:
            return torch.group_norm(input, 1, weight, bias, eps)
        if not is_grouped or self.batch_norm_group is None:
            return torch.batch_norm(input, weight, bias, running_mean, running_var, True, momentum, eps, False)

        output, statistics = batch_norm.normalize_groups(input, self.batch_norm_group, weight, bias, eps, running_mean)
        if statistics is not None and not _compat.is_in_backward():
            self.call_counts[name] += 1
            batch_norm.add_statistics(self.statistics, (name, self.call_counts[name]), statistics)
        return output


def find_mixing(together: Observation, apart: Sequence[Observation], has_own_padding: bool) -> Dependence | None:
    """Return what shows that rows are mixed, from passes over the same rows together and in parts.

    This goes by shapes, so it also finds a term that happens to be 0 on these rows. With `has_own_padding`, each part
    is trimmed to its own length, so that more than the rows may change a shape.
    """
    for observation in (together, *apart):
        if found := observation.find_dependence():
            return found
    if has_own_padding:
        return None
    row_count = len(together.part.rows)
    part = max(apart, key=lambda observation: len(observation.part.rows))
    part_rows = len(part.part.rows)
    for site in together.part.joint_sites & part.part.shapes.keys():
        if together.part.shapes[site] != part.part.shapes[site]:
            return dependence.COMPARES_ROWS
    for code_path, length in together.sorted_lengths.items():
        if part.sorted_lengths.get(code_path, length) != length:
            return dependence.COMPARES_ROWS
    for code_path, shape in together.shapes.items():
        lengths = zip(shape, part.shapes.get(code_path, ()), strict=False)
        row_axes = [
            length for length, part_length in lengths if length and length * part_rows == part_length * row_count
        ]
        if len(row_axes) > 1:
            return dependence.COMPARES_ROWS
    return None
