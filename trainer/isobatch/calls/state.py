"""Holds what has been learnt about the calls of one module, and how they are to be cut."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from isobatch.distributed import Ranks
from isobatch.engine.audit_schedule import AuditSchedule
from isobatch.layers.splitter import LayerSplitter
from isobatch.step.outside_variables import OutsideVariables


def new_layer_splitter(outside: OutsideVariables) -> LayerSplitter:
    """Return a splitter for calls whose surrounding code is unknown, and cannot be run again."""
    splitter = LayerSplitter(Ranks(), splits_simple_layers=False, hides_ranks=False)
    splitter.copies_inputs = True  # The loop may change an input before the backward pass.
    splitter.checks_gradients = False  # A hook on a weight may step an optimizer. The audit calls none.
    splitter.checks_weights = True  # The loop may change a weight before the backward pass.
    splitter.cuts_chained_outputs = False  # The loop may ask for the gradient of any output.
    splitter.outside_state = outside.variables
    splitter.follows_surroundings = True  # The loop may add a hook, or change what one reads, at any time.
    return splitter


@dataclass
class CallState:
    """Describes the outermost calls of one module that are alike in training or not, and in needing gradients."""

    outside: OutsideVariables
    layer_splitter: LayerSplitter
    bits: int
    """The lowest precision that has been seen in a call."""
    max_rows: int = sys.maxsize
    """The most rows that memory allows in a part."""
    row_axis: int | None = None
    """The axis of the first input that holds the rows, or None until a call has been cut."""
    is_settled: bool = False
    """Whether smaller parts have been seen to save no more memory, so that the rest is offloaded."""
    chunks_output: bool = False
    """Whether the output of the module's widest linear layer is too large to be on the device at once."""
    can_offload: bool = True
    why_not_cut: str | None = None
    """Why the calls may not run in parts, in words that can follow "because"."""
    measured_elements: int = -1
    """The size of the largest input whose memory has been measured."""
    writes_arguments: bool | None = None
    """Whether the module changes, in place, an input that needs a gradient. None before the first call."""
    has_fused_draws: bool = False
    written_paths: set[str] = field(default_factory=set)
    audits: AuditSchedule = field(default_factory=AuditSchedule)
    is_too_large_to_audit_whole: bool = False
    unaudited_layers: set[str] = field(default_factory=set)
    """The layers that ran in parts in the latest call that was not audited."""
    inherited_layers: set[str] = field(default_factory=set)
    """The same of the run before a resume. Until an audit has passed, it fails if one of them may not be cut now."""
    is_repeatable: bool = True
    """Whether a call may be undone and run again. If not, `why_not_cut` says why."""

    @classmethod
    def of(cls, layers: Mapping[str, nn.Module], parameters: Iterable[Tensor]) -> "CallState":
        """Return the state before the first call."""
        outside = OutsideVariables(layers.values())
        outside.affect_step = True  # A pass that is undone must not count in a global variable.
        sizes = [each.dtype.itemsize for each in parameters if each.is_floating_point()]
        return cls(outside, new_layer_splitter(outside), bits=max(16, 8 * min(sizes, default=4)))
