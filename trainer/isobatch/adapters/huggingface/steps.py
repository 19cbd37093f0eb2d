"""Defines `adapt`, which hands the training and evaluation steps of a Hugging Face `Trainer` to the core."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from isobatch.adapters.huggingface import _compat
from isobatch.adapters.huggingface.evaluation import Evaluation, Prediction
from isobatch.adapters.huggingface.notional_batch import (
    as_one_batch,
    guard_collator,
    notional_batch,
    refuse_changed_accumulation,
    require_notional_batches,
)
from isobatch.adapters.huggingface.one_process import hide_processes, one_process
from isobatch.adapters.huggingface.refusals import refuse_unsupported
from isobatch.adapters.huggingface.runtime import TrainerRun, undo_automatic_tf32
from isobatch.adapters.huggingface.subclass import adapted_class
from isobatch.adapters.huggingface.training import Training
from isobatch.distributed import Ranks
from isobatch.engine.engine import Engine
from isobatch.options import SplitOptions
from isobatch.patching import replaced
from isobatch.plan import BatchPlan


def adapt(trainer: Trainer, options: SplitOptions | None = None) -> "Steps":
    """Make a trainer give the whole notional batch's result, in the memory and on the ranks that there are.

    The notional batch is `per_device_train_batch_size` times `gradient_accumulation_steps`, on all devices together.
    Raises `UsageError` for a trainer whose result would depend on the machine. A second call only sets the options.
    """
    if isinstance(earlier := vars(trainer).get("isobatch_steps"), Steps):
        earlier.options = options or SplitOptions()
        return earlier
    _compat.require_private_names()
    refuse_unsupported(trainer)
    _compat.use_one_gpu(trainer.args)
    undo_automatic_tf32(trainer.args)
    hide_processes(trainer)
    steps = Steps(trainer, options or SplitOptions())
    script_class: Any = type(trainer)
    trainer.__class__ = adapted_class(script_class)
    vars(trainer)["isobatch_steps"] = steps
    _compat.around_training_loop(trainer, steps.training)
    return steps


class Steps:
    """Holds what the core knows of one trainer. The trainer's adapted methods call those of this class.

    Attributes:
        options: The options of the next `train` or evaluation.
        engine: The engine of the running or latest `train`, from before its callbacks' `on_train_begin`.
        run: The run of the `train` that is going on, or else of the evaluation that is.
    """

    def __init__(self, trainer: Trainer, options: SplitOptions) -> None:
        self.trainer = trainer
        self.options = options
        self.ranks = Ranks(trainer.args.process_index, trainer.args.world_size)
        self.engine: Engine | None = None
        self.run: TrainerRun | None = None
        self.updates: Training | None = None
        self._evaluation: Evaluation | None = None
        self._accumulation_steps: int | None = None
        """The script's own `gradient_accumulation_steps`, during `train`."""

    @property
    def notional_batch(self) -> int:
        """Return the examples of one update, on all devices together."""
        return notional_batch(self.trainer.args)

    @property
    def batch_plan(self) -> BatchPlan | None:
        """Return how the latest training batch was cut, or None before the first."""
        return None if self.engine is None else self.engine.planner.plan

    @contextmanager
    def training(self) -> Iterator[None]:
        """Run the trainer's loop on notional batches in the block."""
        trainer = self.trainer
        refuse_unsupported(trainer)
        _compat.use_one_gpu(trainer.args)
        events = _Events(self)
        trainer.callback_handler.callbacks.insert(0, events)
        with ExitStack() as stack:
            stack.callback(trainer.pop_callback, events)
            stack.enter_context(replaced(self, "_accumulation_steps", trainer.args.gradient_accumulation_steps))
            stack.enter_context(as_one_batch(trainer))
            stack.enter_context(self._around_assigned("training_step", self.run_update))
            stack.enter_context(self._around_assigned("get_train_dataloader", self.make_training_loader))
            stack.callback(self._end_run)
            yield

    def make_training_loader(self, get_loader: Any) -> Any:
        """Return the loader of the script's `get_train_dataloader`. During `train`, its batches stay on the host."""
        accelerator = self.trainer.accelerator
        if self._accumulation_steps is None:
            return get_loader()
        with one_process(accelerator, as_first=True), replaced(accelerator, "device_placement", False):
            loader = get_loader()
        require_notional_batches(loader, self.notional_batch, self._accumulation_steps)
        guard_collator(loader, self.notional_batch, self._accumulation_steps)
        return loader

    def begin_training(self) -> None:
        """Make the splitter, once the model is on its device and the optimizer exists."""
        self.run = TrainerRun(self.trainer, self.options, self.ranks, is_training=True)
        self.engine = self.run.splitter.engine
        self.updates = Training(self.run)

    def run_update(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Run the script's `training_step`. Outside `train` it runs as it is."""

        def run_on(batch: Any) -> Tensor:
            return training_step(model, batch, *args, **kwargs)

        if self.updates is None:
            return run_on(inputs)
        refuse_changed_accumulation(self.trainer.args)
        return self.updates.run_update(run_on, inputs)

    def backward(self, training_step: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """Run the `training_step` of Hugging Face's own class. Outside `train` it runs as it is."""
        return training_step(inputs) if self.updates is None else self.updates.backward(training_step, inputs)

    @contextmanager
    def evaluating(self, name: str) -> Iterator[None]:
        """Send the block's calls of `prediction_step` to the core. `name` tells their data set from others."""
        trainer = self.trainer
        with ExitStack() as stack:
            if self.run is None:
                stack.callback(self._end_run)
            evaluation = Evaluation(self._present_run, name, trainer.preprocess_logits_for_metrics)
            stack.enter_context(replaced(self, "_evaluation", evaluation))
            stack.enter_context(replaced(trainer, "preprocess_logits_for_metrics", None))
            stack.enter_context(self._around_assigned("prediction_step", self.predict))
            yield

    def predict(
        self,
        prediction_step: Callable[..., Prediction],
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Prediction:
        """Run the script's `prediction_step`. Outside `evaluation_loop` it runs as it is."""

        def run_on(batch: Any) -> Prediction:
            return prediction_step(model, batch, prediction_loss_only, *args, **kwargs)

        evaluation = self._evaluation
        if evaluation is None:
            return run_on(inputs)
        with replaced(self, "_evaluation", None):
            return evaluation.predict(run_on, inputs, prediction_loss_only)

    def _around_assigned(self, name: str, run: Callable[..., Any]) -> AbstractContextManager[None]:
        """Return a context in which `run` gets a method that is assigned to the trainer, and so hides its class's."""
        assigned = vars(self.trainer).get(name)
        return nullcontext() if assigned is None else replaced(self.trainer, name, partial(run, assigned))

    def _present_run(self) -> TrainerRun:
        if self.run is None:
            self.run = TrainerRun(self.trainer, self.options, self.ranks, is_training=False)
        return self.run

    def _end_run(self) -> None:
        if self.updates is not None:
            self.updates.close()
        if self.run is not None:
            self.run.splitter.close()
        self.run = self.updates = None


class _Events(TrainerCallback):
    """Tells `Steps` where the trainer's loop stands."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._steps.begin_training()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        assert self._steps.updates is not None
        self._steps.updates.reserve_for_optimizer()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        assert self._steps.updates is not None
        self._steps.updates.end_update()
