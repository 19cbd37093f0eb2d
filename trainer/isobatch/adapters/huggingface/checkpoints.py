"""Says what a checkpoint holds of a `Trainer`'s run, and loads it on any machine."""

import copy
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from isobatch.adapters.huggingface import _compat
from isobatch.attributes import checkpoint_file, contents, optimizer_groups, run_state
from isobatch.attributes.tracker import AttributeTracker
from isobatch.engine.engine import Engine

VERSION = 1
SECTION = checkpoint_file.SECTION
_REBUILT_SECTIONS = ("state", "scheduler")
"""The sections in which an entry that cannot be stored, such as a logged image or a function, is left out."""
_LOCAL_STATE = ("is_local_process_zero", "is_world_process_zero", "stateful_callbacks")
"""The fields of `TrainerState` that belong to this process, or that the trainer fills in as it saves."""
_STOP_FLAGS = ("should_training_stop", "should_epoch_stop")
"""The fields of `TrainerControl` that the hooks which a resumed run calls again could leave set."""


def write(checkpoint: dict[str, Any], path: Path) -> None:
    """Write the checkpoint whole or not at all. Raises `OSError`, or `UsageError` if only pickle could store it."""
    checkpoint_file.write(checkpoint, path, VERSION, _REBUILT_SECTIONS)


def read(path: Path) -> dict[str, Any]:
    """Return the checkpoint, with its tensors on the host. Raises `UsageError` if a newer version wrote it."""
    return checkpoint_file.read(path, VERSION)


class RunState:
    """Follows one call of `train`. Make it as training begins, before any checkpoint is loaded.

    `relocate` gives what a path among the saved attributes becomes, if the run's folder has moved.
    """

    def __init__(self, trainer: Any, engine: Engine, relocate: Callable[[str], str]) -> None:
        self._trainer = trainer
        self._engine = engine
        self._relocate = relocate
        self._model: nn.Module = trainer.model
        self._optimizer = trainer.optimizer.optimizer
        self._first_tools = self._tools()
        self._base_weights = _base_weights(self._model)
        self.tracker = AttributeTracker(self._model, self._first_tools | _never_tracked(trainer))
        owners = [self._model, trainer, *filter(_has_own_state, trainer.callback_handler.callbacks)]
        for name, owner in run_state.by_unique_name([(type(owner).__name__, owner) for owner in owners]).items():
            self.tracker.track(name, owner)
        for name in ("args", "compute_metrics", "compute_loss_func"):
            self.tracker.track(name, getattr(trainer, name))
        for name in ("train_dataset", "eval_dataset", "data_collator"):
            self.tracker.track(name, getattr(trainer, name), is_data=True)
        self._variables = run_state.Variables([*self._model.modules(), *owners], self.tracker)

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state between two updates. All ranks must call it."""
        trainer = self._trainer
        model = self._model
        scaler = trainer.accelerator.scaler
        state = {field.name: getattr(trainer.state, field.name) for field in fields(trainer.state)}
        return {
            "weights": self._weights(),
            "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
            "groups": optimizer_groups.parameter_group_names(model, self._optimizer),
            "optimizer": self._optimizer.state_dict(),
            "gradients": [each.grad for each in self._optimized()],  # The trainer clears only those of its model.
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": None if scaler is None else scaler.state_dict(),
            "state": {name: value for name, value in state.items() if name not in _LOCAL_STATE},
            "stops": {name: getattr(trainer.control, name) for name in _STOP_FLAGS},
            "totals": _compat.running_totals(trainer),
            SECTION: {
                "units_seen": self._engine.units_seen,
                "skipped": (self._engine.guard.skipped, self._engine.guard.skipped_in_a_row),
                "unaudited": self._engine.planner.unaudited_updates(),
                "attributes": self._attributes(),
            },
        }

    def load_state_dict(self, checkpoint: dict[str, Any]) -> list[str]:
        """Load what `state_dict` returned, which stays unchanged, and return in words how that falls short."""
        trainer = self._trainer
        engine = self._engine
        extras = checkpoint[SECTION]
        own = run_state.own_state(extras["attributes"], engine.ranks)
        self._variables.restore(own["numbers"])
        is_complete = self.tracker.restore(own["changes"], relocate=self._relocate)

        is_complete &= not self._model.load_state_dict(checkpoint["weights"], strict=False).unexpected_keys
        frozen = set(checkpoint["frozen"])
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        optimizer_groups.restore_parameter_groups(self._model, self._optimizer, checkpoint["groups"])
        self._optimizer.load_state_dict(checkpoint["optimizer"])
        for weight, gradient in zip(self._optimized(), checkpoint["gradients"], strict=True):
            weight.grad = None if gradient is None else gradient.to(weight.device, copy=True)
        optimizer_groups.restore_schedule_functions(trainer.lr_scheduler, checkpoint["scheduler"])
        trainer.lr_scheduler.load_state_dict(copy.deepcopy(checkpoint["scheduler"]))
        if trainer.accelerator.scaler is not None and checkpoint["scaler"]:
            trainer.accelerator.scaler.load_state_dict(checkpoint["scaler"])

        vars(trainer.state).update(copy.deepcopy(checkpoint["state"]))
        vars(trainer.control).update(checkpoint["stops"])
        _compat.set_running_totals(trainer, checkpoint["totals"])
        engine.units_seen = extras["units_seen"]
        engine.guard.skipped, engine.guard.skipped_in_a_row = extras["skipped"]
        engine.planner.restore_unaudited_updates(extras["unaudited"])
        return run_state.why_inexact(extras["attributes"], engine.ranks, all(engine.ranks.gather(is_complete)))

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _weights(self) -> dict[str, Any]:
        """Return the model's state dict, without the weights under an adapter that are as the script loaded them."""
        trained = set(self._optimized())
        weights: dict[str, Any] = self._model.state_dict()
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            is_base = name in self._base_weights and parameter not in trained
            if is_base and self._base_weights[name] == _checksum(parameter):
                weights.pop(name, None)
        return weights

    def _attributes(self) -> dict[str, Any]:
        own = {"changes": self.tracker.changes(), "numbers": self._variables.changes()}
        tools = self._tools()
        replaced = [f"the new {name}" for name, tool in self._first_tools.items() if tools[name] is not tool]
        return run_state.gather_states(own, self.tracker.unsaved + replaced, self._engine.ranks)

    def _tools(self) -> dict[str, Any]:
        """Return the objects that have state dicts, and that a resumed run could not make if they were replaced."""
        optimizer = self._trainer.optimizer
        inner = getattr(optimizer, "optimizer", optimizer)
        return {"optimizer": optimizer, "inner optimizer": inner, "scheduler": self._trainer.lr_scheduler}


def _never_tracked(trainer: Trainer) -> dict[str, Any]:
    """Return the objects that the user's may refer to, but that are saved in another way or hold nothing of the run."""
    names = ("accelerator", "callback_handler", "control", "processing_class", "state")
    objects = {f"trainer.{name}": getattr(trainer, name) for name in names}
    return objects | {"distributed_state": trainer.args.distributed_state}


def _has_own_state(callback: Any) -> bool:
    """Return False for a callback that only shows or sends values, such as a progress bar or a logger."""
    is_built_in = contents.package_of(type(callback)) == "transformers"
    return isinstance(callback, ExportableState) or not (is_built_in or contents.is_tool(callback))


def _base_weights(model: nn.Module) -> dict[str, object]:
    """Return a checksum of each frozen weight of a PEFT model, by name. Any other model is saved whole."""
    if not hasattr(model, "peft_config"):
        return {}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: _checksum(parameter) for name, parameter in parameters if not parameter.requires_grad}


def _checksum(parameter: Tensor) -> object:
    return contents.checksum(parameter.data, is_sampled=True)  # `data` has no version, so only the values count.
