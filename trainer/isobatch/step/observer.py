"""Keys the random draws and groups BatchNorm during one run of a step, and records what each pass in it did."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from isobatch import _compat, batch_norm, dependence, rng
from isobatch.dependence import Dependence
from isobatch.randomness.draws import Draws, MadeDraws, Part
from isobatch.step.trace import CodePath, Shapes

_plain_attention = nn.functional.scaled_dot_product_attention


@dataclass
class Observation:
    """Holds what one pass over some of the rows did, apart from its results."""

    part: Part
    shapes: Shapes = field(default_factory=dict)
    """The shape that each code path gave, as the pass's trace recorded it."""
    mixing_batch_norm: str | None = None
    """A BatchNorm layer whose statistics would be other ones in the whole batch."""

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
    """The dict that receives the statistics of BatchNorm's groups."""
    on_fused_draw: Callable[[], None]
    """The function to call when a check keeps off a GPU kernel that would have drawn its own dropout."""
    is_check: bool = False
    call_counts: Counter[Hashable] = field(default_factory=Counter)
    """How often each layer has drawn or normalised. Each part of a layer's rows must start from the same counts."""
    made_draws: MadeDraws = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._draws = Draws(self._drawing_layer, self.call_counts, self.made_draws)
        self._observation: Observation | None = None

    @property
    def share_of_rows(self) -> float:
        """Return the share of a layer's rows that is running at present."""
        part = self._draws.part
        return 1 if part is None else len(part.rows) / part.total_rows

    @property
    def has_used_host_generator(self) -> bool:
        """Return whether a draw has named torch's own host generator."""
        return self._draws.has_used_host_generator

    def next_seed(self) -> int:
        """Return a seed for the draws that are not keyed."""
        return self._draws.next_seed()

    def keying_draws(self) -> AbstractContextManager[None]:
        """Key the block's draws, unless they are left to torch. A draw that is repeated gets its earlier key."""
        return self._draws.active() if self.is_check or self.randomness != "native" else nullcontext()

    def for_check(self) -> "Observer":
        """Return an observer for a check that starts from here, and leaves this one as it is."""
        return replace(self, statistics={}, is_check=True, call_counts=self.call_counts.copy(), made_draws={})

    @contextmanager
    def active(self) -> Iterator[None]:
        """Key the block's draws and group its BatchNorm, forward and backward."""
        with ExitStack() as stack:
            stack.enter_context(self.keying_draws())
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

    @cached_property
    def _names_by_id(self) -> dict[int, str]:
        return {id(layer): name for name, layer in self.layers.items()}

    def _drawing_layer(self) -> str:
        """Return the name that keys a draw, which must not depend on whether torch has really compiled the code."""
        return _compat.calling_layer_outside_compiled_code(self._names_by_id)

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
        name = _compat.calling_layer(self._names_by_id)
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


def find_mixing(together: Observation, apart: Sequence[Observation]) -> Dependence | None:
    """Return what the BatchNorm layers and the draws show, in passes over the same rows together and in parts."""
    for observation in (together, *apart):
        if found := observation.find_dependence():
            return found
    part = max(apart, key=lambda observation: len(observation.part.rows)).part
    for site in together.part.joint_sites & part.shapes.keys():
        if together.part.shapes[site] != part.shapes[site]:
            return dependence.PERMUTES_ROWS
    return None


def find_variations(passes: Sequence[tuple[int, Shapes]]) -> set[CodePath]:
    """Return the code paths in which the parts of one batch differ, given each part's number of rows and its shapes.

    Such a part took another branch than the rest, or made a tensor whose size follows from its values, such as the
    length of its longest row. Either may make the result depend on which rows came together.
    """
    first_rows, first = passes[0]
    variations = set()
    for row_count, shapes in passes[1:]:
        if shapes == first:
            continue
        variations |= shapes.keys() ^ first.keys()
        for code_path in shapes.keys() & first.keys():
            lengths = zip_longest(first[code_path], shapes[code_path], fillvalue=-1)
            if any(own != other and own * row_count != other * first_rows for own, other in lengths):
                variations.add(code_path)
    return variations
