"""Tells from the call stack whether it is the script that asks about the ranks, and what it should be told."""

import ast
from collections.abc import Iterator
from types import FrameType

from isobatch._compat import caller_frame
from isobatch.adapters.lightning import _compat
from isobatch.adapters.lightning.hidden_ranks import source
from isobatch.adapters.lightning.hidden_ranks.source import RankUse
from isobatch.libraries import canonical_name

_FRAMEWORKS = ("torch", "lightning", "isobatch", "isosweep")
_LOGGED_VALUES = "lightning.pytorch.trainer.connectors.logger_connector.result"
"""The module of Lightning that reduces what `self.log(..., sync_dist=True)` was given, on the script's behalf."""
_COLLECTIVES = "torch.distributed.distributed_c10d"
_RELAYING_MODULES = (
    "isobatch._compat",
    "isobatch.adapters.lightning.hidden_ranks",
    "lightning_utilities",
    "torch.autograd.function",
    "torch.distributed.c10d_logger",
    "torch.distributed.nn.functional",
    "torch.utils.data.distributed",
    "typing_extensions",
    "warnings",
    _COLLECTIVES,
)
"""The modules that only pass on their caller's question about the ranks."""
_RELAYING_FUNCTIONS = frozenset(
    {"world_size", "global_rank", "num_devices", "device_ids", "num_nodes", "num_processes"}
    | {"distributed_sampler_kwargs", "all_gather", "reduce", "is_hidden_from_caller"}
    | _compat.LIGHTNING_COLLECTIVE_HELPERS
)
"""The names of the frameworks' functions that only pass on their caller's question about the ranks."""
_HIDDEN_COLLECTIVES = ("get_world_size", "get_rank", "all_", "gather", "reduce")
"""The beginnings of the names in `torch.distributed` that act as on one device. Barriers and broadcasts do not."""
_DATA_HOOKS = ("setup", "train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


def is_script() -> bool:
    """Return whether the present call about the ranks comes from the script, or from a library that it uses."""
    return _script_frame() is not None


def wants_size_one() -> bool:
    """Return whether the script asks how many devices there are, other than to skip a barrier or broadcast on one."""
    frame = _script_frame()
    return frame is not None and not source.guards_barrier(_receivers(frame)[-1])


def wants_rank_zero() -> bool:
    """Return whether the script reads the rank to find its share of something, which on one device is all of it.

    Otherwise it gets the real rank, since it may leave a job such as writing a file to the first.
    """
    frame = _script_frame()
    if frame is None:
        return False
    use = source.rank_use(_receivers(frame)[-1])
    if use is RankUse.UNKNOWN:
        return _is_loading_data()
    return use is RankUse.SHARE


def wants_rank_axis() -> bool:
    """Return whether the script needs the first axis that `all_gather` adds under DDP, and not on one device."""
    frame = _script_frame()
    nodes = [] if frame is None else _receivers(frame)
    return any(map(source.removes_rank_axis, nodes)) and not any(map(source.tests_world_size, nodes))


def _script_frame() -> FrameType | None:
    """Return the frame that has made the present call about the ranks, or None if it must see the real ones."""
    collective = None
    for frame in _stack():
        module = _module_of(frame)
        function = frame.f_code.co_name
        is_framework = module.partition(".")[0] in _FRAMEWORKS
        if module == _COLLECTIVES:
            collective = function  # The outermost counts: a broadcast asks for the rank too.
        if module.startswith(_RELAYING_MODULES) or (is_framework and function in _RELAYING_FUNCTIONS):
            continue
        is_hidden = collective is None or collective.startswith(_HIDDEN_COLLECTIVES)
        return frame if is_hidden and (module == _LOGGED_VALUES or not is_framework) else None
    return None


def _receivers(frame: FrameType) -> list[ast.AST | None]:
    """Return the frame's present call, and each call above that only gets the value handed on, as by `get_rank()`."""
    nodes = [source.node_of(frame)]
    while source.is_returned(nodes[-1]) and frame.f_back is not None:
        frame = frame.f_back
        nodes.append(source.node_of(frame))
    return nodes


def _is_loading_data() -> bool:
    """Return whether a data hook, a sampler or a data set is running."""
    for frame in _stack():
        module = _module_of(frame)
        if module.startswith("torch.utils.data") or frame.f_code.co_name in _DATA_HOOKS:
            return True
        if module == "lightning.pytorch.trainer.call":  # It has called some other hook.
            return False
    return False


def _stack() -> Iterator[FrameType]:
    frame = caller_frame(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return canonical_name(frame.f_globals.get("__name__") or "")
