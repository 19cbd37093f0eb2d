"""Fills in the core's `Runtime` from a Lightning trainer, and holds back a step's calls of `self.log`."""

import inspect
import numbers
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from isobatch.adapters.lightning.hidden_ranks import collectives
from isobatch.advice import Advice
from isobatch.distributed import Ranks
from isobatch.libraries import top_package
from isobatch.patching import replaced
from isobatch.runtime import Runtime
from isobatch.step.logs import reduction_name
from isobatch.transfer import to_device

_LOG_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]
"""The parameters of `LightningModule.log` that follow `self`, `name` and `value`."""
_ADVICE = Advice(
    between_updates="a hook such as on_train_batch_end",
    mergeable_log="log it as a torchmetric",
    bf16='precision="bf16-mixed"',
)


def runtime_of(trainer: Trainer, move_batch: Callable[[Any], Any]) -> Runtime:
    """Return the runtime of a trainer whose module is on its device, with its optimizers."""
    module = trainer.lightning_module
    plugin = trainer.precision_plugin
    ranks = Ranks(trainer.global_rank, trainer.world_size)
    return Runtime(
        device=module.device,
        bits=next((bits for bits in (64, 32) if str(bits) in str(trainer.precision)), 16),
        ranks=ranks,
        optimizers=trainer.optimizers if trainer.training else [],
        schedulers=lambda: [config.scheduler for config in trainer.lr_scheduler_configs],
        scaler=getattr(plugin, "scaler", None),
        backward=lambda loss: plugin.backward(loss, module, None),
        move_batch=move_batch,
        convert_input=plugin.convert_input,
        without_autocast=partial(replaced, plugin, "forward_context", nullcontext),
        capture_logs=partial(_capture_logs, module),
        log=partial(_log, module, ranks),
        outside_state=partial(_outside_state, trainer),
        syncing_metrics=collectives.syncing_metrics,
        advice=_ADVICE,
    )


def _capture_logs(module: LightningModule, record: Callable[..., bool]) -> AbstractContextManager[None]:
    original_log = module.log

    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(_LOG_OPTIONS, args, strict=False)) | kwargs
        options.pop("sync_dist_group", None)
        if not record(name, value, options):
            original_log(name, value, *args, **kwargs)  # Lightning explains what is wrong with the value.

    return replaced(module, "log", log)


def _log(module: LightningModule, ranks: Ranks, name: str, value: Any, options: dict[str, Any]) -> None:
    """Log a whole batch's value, which is the same on every rank."""
    # Lightning warns about an epoch's value that it has not reduced over the ranks itself, so let it. A mean, a
    # maximum or a minimum of equal values stays the same, and so does a sum to which only rank 0 adds.
    is_for_epoch = bool(options.get("on_epoch")) or not module.trainer.training
    syncs = ranks.size > 1 and is_for_epoch and not isinstance(value, Metric)
    if syncs and ranks.rank != 0 and reduction_name(options) == "sum":
        value = value * 0
    if isinstance(value, numbers.Real) and module.device.type == "cuda":  # Lightning's own copy would wait.
        value = to_device(torch.tensor(float(value)), module.device)
    options |= {"sync_dist": syncs, "rank_zero_only": False}
    module.log(name, value, **options)


def _outside_state(trainer: Any) -> dict[str, Any]:
    """Return the attributes of the user's callbacks and data module, by name."""
    state = {}
    for index, owner in enumerate([trainer.datamodule, *trainer.callbacks]):
        if top_package(type(owner)) not in ("builtins", "isobatch", "isosweep", "lightning"):
            state[f"{type(owner).__name__}[{index}]"] = vars(owner)
    return state
