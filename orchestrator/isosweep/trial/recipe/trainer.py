"""Holds the trainer of a recipe, which tells the module the true length of its run, and builds the file's callbacks."""

import inspect
import math
import pkgutil
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule

import isobatch
from isosweep import _compat
from isosweep.errors import InputError
from isosweep.sweepfile.command import expanded
from isosweep.sweepfile.trainer_arguments import TrainerArguments


class RecipeTrainer(isobatch.Trainer):
    """Gives `max_epochs` and `estimated_stepping_batches` the values that follow from a number of updates.

    The run ends after `max_updates`, which may be in mid-epoch. Lightning's loop gets as many epochs as there are
    updates, which is a limit that never comes first.
    """

    def __init__(self, max_updates: int, callbacks: Sequence[Callback] = (), **arguments: Any) -> None:
        self._max_updates = max_updates
        self._data_setup = _DataSetup()
        super().__init__(max_epochs=max_updates, callbacks=[self._data_setup, *callbacks], **arguments)
        self.first_given_callback = self.callbacks.index(self._data_setup) + 1
        """The position at which the callbacks that were given begin, after those that the trainer puts first."""

    @property
    def max_epochs(self) -> int | None:
        """The number of epochs that the run begins, or -1 if the loader has no length. Asking opens the loader."""
        if not self._data_setup.is_done:
            return super().max_epochs
        _compat.load_training_data(self)
        if not 0 < self.num_training_batches < math.inf:
            return -1
        return math.ceil(self._max_updates / self.num_training_batches)

    @property
    def estimated_stepping_batches(self) -> int:
        """The number of updates in the whole run."""
        return self._max_updates


class _DataSetup(Callback):
    """Notes when a data module has been set up. Lightning does that before it sets up any callback."""

    def __init__(self) -> None:
        self.is_done = False

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        self.is_done = True


class LoaderMeasured(Exception):
    """Ends a `fit` whose only purpose was to find `num_training_batches`."""


class StopAtLoader(Callback):
    """Opens the training loader as soon as that is possible, and raises `LoaderMeasured`."""

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        _compat.load_training_data(trainer)
        raise LoaderMeasured


def build_callbacks(arguments: TrainerArguments | None) -> list[Callback]:
    """Return the callbacks under `training.trainer`. Raises `InputError` if one cannot be made as it is written."""
    callbacks = []
    for spec in arguments.callbacks if arguments else ():
        callback = _instantiate(spec.class_path, expanded(spec.init_args))
        if not isinstance(callback, Callback):
            raise InputError(f"training.trainer.callbacks: {spec.class_path} must be a lightning.pytorch.Callback.")
        callbacks.append(callback)
    return callbacks


def _instantiate(class_path: str, init_args: dict[str, Any]) -> Any:
    """Call the class with those arguments, of which any that has a `class_path` is made first."""
    try:
        named_class = pkgutil.resolve_name(class_path)
        inspect.signature(named_class).bind(**init_args)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"training.trainer.callbacks: {class_path} cannot be made: {error}. Check its class_path and init_args."
        ) from None
    for name, value in init_args.items():
        if isinstance(value, dict) and "class_path" in value:
            init_args[name] = _instantiate(value["class_path"], value.get("init_args", {}))
    return named_class(**init_args)
