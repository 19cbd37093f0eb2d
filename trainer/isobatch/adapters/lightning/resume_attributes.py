"""Saves and restores the attributes of a run's module, data module, callbacks and loaders, for `ExactResume`."""

import copy
from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging

from isobatch.adapters.lightning import _compat, loaders
from isobatch.adapters.lightning.data_order import ResumePosition
from isobatch.adapters.lightning.strategy import strategy_of
from isobatch.attributes import contents, run_state
from isobatch.attributes.tracker import AttributeTracker

_MAX_BYTES_FOR_LOADERS = 2**20
"""The largest tensor that is saved a second time, as part of the state in which a loader was made."""
_LOADER_NAMES = {True: "train_dataloader", False: "val_dataloader"}


class RunAttributes:
    """Follows one call to `fit`, from `on_fit_start` until `close`.

    A loader depends on the state in which it was asked for, and not on that of the checkpoint. So for loaders that are
    asked for in mid-run, that state is saved too.
    """

    def __init__(self, trainer: Any, position: ResumePosition, relocate: Callable[[str], str]) -> None:
        self._relocate = relocate
        self._first_optimizers: list[Any] = []
        self._trainer = trainer
        self._position = position
        self._ranks = strategy_of(trainer).require_engine().ranks
        self._tracker: AttributeTracker | None = None
        self._variables: run_state.Variables | None = None
        self._requests: dict[bool, dict[str, Any]] = {}
        """The state in which the present loaders were asked for, for training (True) and for validation (False)."""
        self._saved: dict[str, Any] | None = None
        self._has_started = False
        self.close = _compat.intercept_loader_requests(trainer, self._on_loader_request)

    def start_tracking(self) -> None:
        """Take the present state as the one from which changes count. Call it in `on_train_start`."""
        trainer = self._trainer
        module = trainer.lightning_module
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        saved_by_lightning = {"optimizers": trainer.optimizers, "schedulers": schedulers, "loggers": trainer.loggers}
        constants = {
            f"trainer.{name}[{index}]": item
            for name, items in saved_by_lightning.items()
            for index, item in enumerate(items)
        }
        self._tracker = AttributeTracker(module, {"trainer": trainer, **constants})
        callbacks = [callback for callback in trainer.callbacks if not contents.is_tool(callback)]
        owners = [owner for owner in (module, trainer.datamodule, *callbacks) if owner is not None]
        for name, owner in run_state.by_unique_name([(type(owner).__name__, owner) for owner in owners]).items():
            self._tracker.track(name, owner)
        for training in _LOADER_NAMES:
            self._track_loaders(training)
        self._variables = run_state.Variables([*module.modules(), *owners], self._tracker)
        self._first_optimizers = _optimizers_and_schedulers(trainer)

    def note_epoch_start(self) -> None:
        """Record what the run had made before its first epoch. Call this first in each `on_train_epoch_start`."""
        if self._tracker is not None and not self._has_started:
            self._has_started = True
            self._tracker.note_start()

    def state_dict(self) -> dict[str, Any]:
        """Return what has changed, and under "unsaved" the paths of what had to be left out. All ranks must call it."""
        assert self._tracker is not None
        own = {
            "changes": self._tracker.changes(),
            "numbers": self._changed_numbers(),
            "requests": self._requests,
            "orders": [order.state_dict() for order in self._position.orders[True]],
        }
        unsaved = list(self._tracker.unsaved)
        if list(map(id, _optimizers_and_schedulers(self._trainer))) != list(map(id, self._first_optimizers)):
            unsaved.append("the optimizer or scheduler that has replaced the first")
        return run_state.gather_states(own, unsaved, self._ranks)

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Keep what `state_dict` returned, for the methods below. A checkpoint of version 1 has none."""
        self._saved = state

    def request_saved_loaders(self) -> None:
        """Ask again for the loaders that the saved run had asked for in mid-run, in the state that it then had."""
        own = self._own_saved_state()
        if own is None or self._tracker is None:
            return
        for training, request in own["requests"].items():
            self._restore(own)  # This gives the large tensors, which a request leaves out.
            self._restore(request)
            _compat.restore_fit_progress(self._trainer, copy.deepcopy(request["progress"]))
            _compat.request_loaders(self._trainer, training)

    def prepare_first_pass(self, batch: int) -> None:
        """Undo what the hooks that start an epoch have done once more, and let the loaders start at that batch."""
        self.restore()
        own = self._own_saved_state()
        states = dict(enumerate(own["orders"])) if own else {}
        for index, order in enumerate(self._position.orders[True]):
            order.resume_at(batch, states.get(index))

    def restore(self, has_begun_pass: bool = False) -> list[str]:
        """Give every attribute its saved value, and return the ways in which that falls short, in words."""
        own = self._own_saved_state()
        if own is None or self._saved is None:
            return []
        pairs = zip(self._position.orders[True], own["orders"], strict=False) if has_begun_pass else ()
        is_complete = self._restore(
            own, keep=[item for order, state in pairs for item in order.read_ahead_state(state)]
        )
        if has_begun_pass:
            is_complete = all(self._ranks.gather(is_complete))
        return run_state.why_inexact(self._saved, self._ranks, is_complete)

    def _restore(self, state: dict[str, Any], keep: list[Any] | None = None) -> bool:
        assert self._tracker is not None and self._variables is not None
        self._variables.restore(state["numbers"])
        return self._tracker.restore(state["changes"], set(map(id, keep or ())), self._relocate)

    def _own_saved_state(self) -> dict[str, Any] | None:
        return None if self._saved is None else run_state.own_state(self._saved, self._ranks)

    def _on_loader_request(self, training: bool, proceed: Callable[[], None]) -> None:
        if self._tracker is not None:
            self._requests.pop(training, None)  # They stay in the order in which they were made.
            self._requests[training] = {
                "progress": self._trainer.fit_loop.state_dict(),
                "changes": self._tracker.changes(_MAX_BYTES_FOR_LOADERS),
                "numbers": self._changed_numbers(),
            }
        self._position.orders[training].clear()
        proceed()
        self._track_loaders(training)

    def _track_loaders(self, training: bool) -> None:
        if self._tracker is not None:
            users_loaders = [loaders.unwrap_loader(each) for each in _compat.current_loaders(self._trainer, training)]
            self._tracker.track(_LOADER_NAMES[training], tuple(users_loaders), is_data=True)

    def _changed_numbers(self) -> dict[str, Any]:
        return {} if self._variables is None else self._variables.changes()


def _optimizers_and_schedulers(trainer: Any) -> list[Any]:
    """Return the optimizers and schedulers, without the schedulers that Lightning's weight averaging replaces."""
    if any(isinstance(callback, StochasticWeightAveraging) for callback in trainer.callbacks):
        return list(trainer.optimizers)
    return [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
