"""Seeding a run by position, saving it between two updates, and entering it there again.

What a run depends on that Lightning's checkpoint leaves out.

Parameter groups that were added to an optimizer in mid-run, as when a backbone is unfrozen.
"""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from isobatch import checkpoint_io, rng
from isobatch.batches import containers
from isobatch.data_order import ResumePosition
from isobatch.distributed import Ranks

Layout = list[list[str | None]]
"""For each of an optimizer's groups, its parameters' names. One that is not the module's has None."""
_EPOCH, _UPDATE, _VALIDATION = 2, 3, 4


def module_state(module: LightningModule, ranks: Ranks) -> dict[str, Any]:
    """All ranks must call it, since each has seen its own rows."""
    metrics = {
        name: (layer._update_count, containers.mapped(layer.metric_state, lambda tensor: tensor.detach().cpu()))
        for name, layer in module.named_modules()
        if isinstance(layer, Metric) and layer.update_called
    }
    return {
        "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
        "evaluating": [name for name, layer in module.named_modules() if not layer.training],
        "generators": {name: item.get_state() for name, item in vars(module).items() if type(item) is torch.Generator},
        "metrics": ranks.gather(metrics),
    }


def restore_module(module: LightningModule, ranks: Ranks, saved: dict[str, Any]) -> None:
    frozen, evaluating = set(saved["frozen"]), set(saved["evaluating"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, state in saved["generators"].items():
        if (generator := getattr(module, name, None)) is not None and len(generator.get_state()) == len(state):
            generator.set_state(state)
    for name, layer in module.named_modules():
        layer.training = name not in evaluating
        if isinstance(layer, Metric):
            shares = saved["metrics"][ranks.rank :: ranks.size]  # the number of ranks may have changed
            _restore_metric(layer, [share[name] for share in shares if name in share])


def _restore_metric(metric: Metric, shares: list[tuple[int, dict[str, Any]]]) -> None:
    Metric.reset(metric)
    for number, (updates, saved) in enumerate(shares):
        state = containers.mapped(saved, lambda tensor: tensor.to(metric.device, copy=True))
        if number:
            metric._reduce_states(state)
        else:
            vars(metric).update(state, _update_count=updates)


def epoch_totals(trainer: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
    """The running sums behind `self.log(..., on_epoch=True)` in training."""
    return {
        key: (item.value, getattr(item, "cumulated_batch_size", None))
        for key, item in trainer.fit_loop.epoch_loop._results.items()
        if item.is_tensor and item.meta.on_epoch and not item.has_reset
    }


def add_epoch_totals(trainer: Any, saved: dict[str, Any]) -> None:
    """Lightning makes a running sum when it is first logged to. Those that now exist are taken out of `saved`."""
    results = trainer.fit_loop.epoch_loop._results
    for key in saved.keys() & results.keys():
        item, (value, weight) = results[key], saved.pop(key)
        value = value.to(item.value.device)
        if item.meta.is_mean_reduction:
            item.value = item.value + value
            item.cumulated_batch_size = item.cumulated_batch_size + weight.to(value.device)
        elif not item.meta.is_sum_reduction:
            item.value = item.meta.reduce_fx(item.value, value)
        elif trainer.is_global_zero:
            item.value = item.value + value


def parameter_group_layout(module: LightningModule, optimizer: Optimizer) -> Layout:
    names = {parameter: name for name, parameter in module.named_parameters()}
    return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def restore_parameter_groups(module: LightningModule, optimizer: Optimizer, saved: Layout) -> None:
    """Give the optimizer the groups that it had, ready for its state dict to fill in their settings."""
    parameters, present = dict(module.named_parameters()), parameter_group_layout(module, optimizer)
    for index, names in enumerate(saved):
        if present[index : index + 1] != [names] and all(name in parameters for name in names):
            group = {**optimizer.defaults, "params": [parameters[name] for name in names if name]}
            optimizer.param_groups[index : index + 1] = [group]
    del optimizer.param_groups[len(saved) :]


def restore_schedule(scheduler: Any, saved: dict[str, Any]) -> None:
    """Give a `LambdaLR` a function for each group. A checkpoint holds no functions, so the last one is repeated."""
    functions = getattr(scheduler, "lr_lambdas", None)
    if not functions:
        return
    del functions[len(saved["lr_lambdas"]) :]
    if missing := len(saved["lr_lambdas"]) - len(functions):
        functions.extend([functions[-1]] * missing)
        warnings.warn(
            "The groups that were added in mid-run resume with the schedule of the last group before them.",
            stacklevel=1,
        )


def ignore_repeats(optimizer: Optimizer) -> None:
    """Until `stop_ignoring_repeats`, let a hook that runs again on a resume add a group that is already there."""
    add = optimizer.add_param_group

    def add_param_group(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        items = param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        present = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not items or not all((item[1] if isinstance(item, tuple) else item) in present for item in items):
            add(param_group)

    vars(optimizer)["add_param_group"] = add_param_group


def stop_ignoring_repeats(optimizer: Optimizer) -> None:
    vars(optimizer).pop("add_param_group", None)


class ExactResume(Callback):
    """Makes every random number follow from `seed` and the place in the run, so those two are all its random state.

    A checkpoint is taken as a batch starts, when the last update's validation, schedules and epoch hooks are all done.
    To resume, Lightning is led to the start of the same batch as if the epoch began there, so that the module's own
    hooks set up whatever they do not save. The state is then loaded once more, which undoes whatever else they did.
    It must come before any callback that changes state in `on_train_batch_start`.
    """

    def __init__(self, seed: int, checkpoint: Path | None = None, most_workers: int | None = None) -> None:
        self._seed, self._most_workers = seed, most_workers
        self._saved = None if checkpoint is None else checkpoint_io.read(checkpoint)
        self._totals: dict[str, Any] = {}

    def save(self, trainer: Any, path: Path) -> None:
        """Call it on all ranks, in `on_train_batch_start`. One from `on_train_end` is good only for its weights."""
        engine, checkpoint = trainer._engine, trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint[checkpoint_io.OURS] = {
            "seed": self._seed,
            "batch": trainer.fit_loop.epoch_loop.batch_progress.current.completed,
            "units_seen": engine.units_seen,
            "skipped": (engine.guard.skipped, engine.guard.in_a_row),
            "logged": dict(trainer.callback_metrics),
            "epoch_totals": epoch_totals(trainer),
            "module": module_state(trainer.lightning_module, engine.ranks),
            "groups": [parameter_group_layout(trainer.lightning_module, each) for each in trainer.optimizers],
        }
        if trainer.is_global_zero:
            checkpoint_io.write(checkpoint, path)

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        start = trainer._splitting.start = ResumePosition(self._seed, self._most_workers)
        if self._saved is not None:
            start.batch = self._saved[checkpoint_io.OURS]["batch"]
            self._load(trainer, self._saved)
            for optimizer in trainer.optimizers:
                ignore_repeats(optimizer)
            _enter(trainer.fit_loop, self._saved["loops"]["fit_loop"], start.batch)

    def on_train_epoch_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._reseed(pl_module, _EPOCH, trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        if self._saved is not None:
            for optimizer in trainer.optimizers:
                stop_ignoring_repeats(optimizer)
            self._load(trainer, self._saved)
            self._totals, self._saved = self._saved[checkpoint_io.OURS]["epoch_totals"], None
        self._reseed(pl_module, _UPDATE, trainer.fit_loop.epoch_loop.batch_progress.total.completed)

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *step: Any) -> None:
        if self._totals:
            add_epoch_totals(trainer, self._totals)

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self._totals = {}

    def on_validation_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._reseed(pl_module, _VALIDATION, 0)

    def _reseed(self, module: LightningModule, *place: int) -> None:
        rng.seed(key := rng.key_of(self._seed, *place))
        if module.device.type == "cuda":
            torch.cuda.manual_seed(key)

    def _load(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        connector, engine, ours = trainer._checkpoint_connector, trainer._engine, checkpoint[checkpoint_io.OURS]
        connector._loaded_checkpoint = checkpoint
        try:
            connector.restore_datamodule()
            connector.restore_model()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            for optimizer, groups in zip(trainer.optimizers, ours.get("groups", ()), strict=False):
                restore_parameter_groups(trainer.lightning_module, optimizer, groups)
            for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
                restore_schedule(config.scheduler, state)
            # A scheduler takes what it needs out of the dict that it is given, and keeps the lists in it.
            connector._loaded_checkpoint = checkpoint | {"lr_schedulers": copy.deepcopy(checkpoint["lr_schedulers"])}
            connector.restore_optimizers_and_schedulers()
        finally:
            connector._loaded_checkpoint = {}
        restore_module(trainer.lightning_module, engine.ranks, ours["module"])
        engine.units_seen, (engine.guard.skipped, engine.guard.in_a_row) = ours["units_seen"], ours["skipped"]
        trainer._logger_connector._callback_metrics.update(ours["logged"])


def _enter(loop: Any, saved: dict[str, Any], batch: int) -> None:
    """Set Lightning's counters to where they were before the batch. Its own restart logic would skip hooks."""
    loop.load_state_dict(saved)
    loop.restarting = False
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    for tracker in (epochs.total, epochs.current, batches.total):
        tracker.ready = tracker.started = tracker.processed = tracker.completed

    def reset() -> None:
        del loop.epoch_loop.reset
        loop.epoch_loop.reset()
        batches.current.ready = batches.current.started = batches.current.processed = batches.current.completed = batch

    loop.epoch_loop.reset = reset
