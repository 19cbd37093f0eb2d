"""Makes Lightning's epoch loop count one notional batch as all the loader's batches that it was made of.

So whatever Lightning or a script counts in batches keeps its meaning under `accumulate_grad_batches`. Like `_compat`,
this module uses Lightning's private names. Its tests are in tests/trainer/test_accumulation.py.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer import call

from isobatch.adapters.lightning import _compat, accumulation, loaders
from isobatch.patching import replaced


def install(trainer: Trainer) -> None:
    """Give the trainer the loop below. Without accumulation, it does what Lightning's does."""
    trainer.fit_loop.epoch_loop.__class__ = _GroupCountingLoop


class _GroupCountingLoop(_TrainingEpochLoop):
    """Runs the hooks and the step once for each group of batches.

    `batch_idx` is that of the group's first batch, and in `on_train_batch_end` that of its last. Lightning then zeroes
    the gradients before the step, and steps the optimizer and the schedulers after it, by its own rules.
    """

    _group_size = 1
    """How many batches make a full group in this epoch."""
    _batches_in_group = 1
    """How many batches the latest group was made of."""
    _uncounted = 0
    """How many of those have not been added to the counters yet."""

    def reset(self) -> None:
        """Begin the pass again if the hooks that start the epoch have changed `accumulate_grad_batches`."""
        super().reset()
        fit_loop: Any = self.trainer.fit_loop
        combined = fit_loop._combined_loader
        size = accumulation.grouping_of(self.trainer).size
        if combined is not None and any(loaders.group_size_of_pass(loader) != size for loader in combined.flattened):
            combined.flattened = [loaders.wrap_for_groups(loader, self.trainer) for loader in combined.flattened]
            if not _compat.will_begin_pass(self.trainer):
                iter(fit_loop._data_fetcher)

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        self._group_size = accumulation.grouping_of(self.trainer).size
        if self._group_size > 1:
            accumulation.refuse_unreachable_conditions(self.trainer)

    def advance(self, data_fetcher: Any) -> None:
        grouping = accumulation.grouping_of(self.trainer)
        accumulation.refuse_change_in_mid_epoch(self._group_size, grouping.size)
        self._batches_in_group = 1
        if grouping.size == 1:
            super().advance(data_fetcher)
            return
        done = self.batch_progress.current.ready
        self._batches_in_group = int(min(grouping.size - done % grouping.size, grouping.epoch_length - done))
        self._uncounted = self._batches_in_group - 1
        with ExitStack() as stack:
            for name in ("_call_callback_hooks", "_call_lightning_module_hook"):
                stack.enter_context(replaced(call, name, self._with_counting(name, data_fetcher)))
            super().advance(data_fetcher)
        if self.batch_progress.current.ready > done:  # A batch of None has had no hooks to count it.
            self._count_rest_of_group(data_fetcher)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Return whether a validation has fallen due after any of the group's batches."""
        for earlier in range(self._batches_in_group):
            self._add_to_counters(-earlier)
            is_due = super()._should_check_val_fx(data_fetcher)
            self._add_to_counters(earlier)
            if is_due:
                return True
        return False

    def _with_counting(self, caller_name: str, data_fetcher: Any) -> Callable[..., Any]:
        """Wrap a function by which Lightning calls hooks. The module's hook is the last before the step."""
        call_hook = getattr(call, caller_name)

        def counting(trainer: Trainer, hook: str, *args: Any, **kwargs: Any) -> Any:
            if trainer is self.trainer and hook == "on_train_batch_end":
                args = (*args[:-1], self.batch_idx)
            result = call_hook(trainer, hook, *args, **kwargs)
            is_before_step = hook == "on_train_batch_start" and caller_name == "_call_lightning_module_hook"
            if trainer is self.trainer and is_before_step:
                self._count_rest_of_group(data_fetcher)
            return result

        return counting

    def _count_rest_of_group(self, data_fetcher: Any) -> None:
        self._add_to_counters(self._uncounted)
        data_fetcher.fetched += self._uncounted
        self._uncounted = 0
        if data_fetcher.length is not None and data_fetcher.fetched >= data_fetcher.length:
            data_fetcher.done = self.batch_progress.is_last_batch = True

    def _add_to_counters(self, batches: int) -> None:
        progress: Any = self.batch_progress
        for tracker in (progress.current, progress.total):
            tracker.ready += batches
            tracker.started += batches
            tracker.processed += batches
            tracker.completed += batches
