"""Defines `adapt`, which hands the training and evaluation steps of a Hugging Face `Trainer` to the core."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, cast

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from isobatch.adapters.huggingface import _compat
from isobatch.adapters.huggingface.evaluation import Evaluation, Prediction
from isobatch.adapters.huggingface.notional_batch import as_one_batch, notional_batch, require_notional_batches
from isobatch.adapters.huggingface.one_process import hide_processes, one_process
from isobatch.adapters.huggingface.refusals import refuse_unsupported
from isobatch.adapters.huggingface.runtime import TrainerRun
from isobatch.adapters.huggingface.training import run_training_step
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
    if isinstance(trainer, _Outermost):
        trainer.isobatch_steps.options = options or SplitOptions()
        return trainer.isobatch_steps
    _compat.require_private_names()
    refuse_unsupported(trainer)
    _compat.use_one_gpu(trainer.args)
    hide_processes(trainer)
    steps = Steps(trainer, options or SplitOptions())
    trainer.__class__ = _adapted_class(type(trainer))
    trainer.isobatch_steps = steps
    trainer.callback_handler.callbacks.insert(0, _Events(steps))
    _compat.around_training_loop(trainer, steps.training)
    return steps


class Steps:
    """Holds what the core knows of one trainer.

    Attributes:
        options: The options of the next `train` or evaluation.
        engine: The engine of the running or latest `train`, from before its callbacks' `on_train_begin`.
        accumulation_steps: The script's own `gradient_accumulation_steps`, during `train`.
    """

    def __init__(self, trainer: Trainer, options: SplitOptions) -> None:
        self.trainer = trainer
        self.options = options
        self.ranks = Ranks(trainer.args.process_index, trainer.args.world_size)
        self.engine: Engine | None = None
        self.run: TrainerRun | None = None
        self.evaluation: Evaluation | None = None
        self.accumulation_steps: int | None = None
        self.losses_in_update = 0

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
        with replaced(self, "accumulation_steps", trainer.args.gradient_accumulation_steps), as_one_batch(trainer):
            try:
                yield
            finally:
                self._end_run()

    def begin_training(self) -> None:
        """Make the splitter, once the model is on its device and the optimizer exists."""
        self.run = TrainerRun(self.trainer, self.options, self.ranks, is_training=True)
        self.engine = self.run.splitter.engine

    @contextmanager
    def evaluating(self, name: str) -> Iterator[None]:
        """Send the block's calls of `prediction_step` to the core. `name` tells their data set from others."""
        trainer = self.trainer
        with ExitStack() as stack:
            if self.run is None:
                stack.callback(self._end_run)
            evaluation = Evaluation(self._present_run, name, trainer.preprocess_logits_for_metrics)
            stack.enter_context(replaced(self, "evaluation", evaluation))
            stack.enter_context(replaced(trainer, "preprocess_logits_for_metrics", None))
            stack.enter_context(one_process(trainer.accelerator))
            yield

    def _present_run(self) -> TrainerRun:
        if self.run is None:
            self.run = TrainerRun(self.trainer, self.options, self.ranks, is_training=False)
        return self.run

    def _end_run(self) -> None:
        if self.run is not None:
            self.run.splitter.close()
            self.run = None


class _Events(TrainerCallback):
    """Tells `Steps` where the trainer's loop stands."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._steps.begin_training()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._steps.losses_in_update = 0


class _Outermost:
    """Holds the methods that run before those of the script's class."""

    isobatch_steps: Steps

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.args, "auto_find_batch_size", False):  # It would change the notional batch.
            return super().train(*args, **kwargs)

    def create_accelerator_and_postprocess(self: Any) -> None:
        super().create_accelerator_and_postprocess()
        hide_processes(self)

    def get_total_train_batch_size(self: Any, args: Any) -> int:
        return notional_batch(args)

    def get_train_dataloader(self: Any) -> Any:
        steps = self.isobatch_steps
        is_for_training = steps.accumulation_steps is not None
        places_batches = self.accelerator.device_placement and not is_for_training
        with (
            one_process(self.accelerator, as_first=True),
            replaced(self.accelerator, "device_placement", places_batches),
        ):
            loader = super().get_train_dataloader()
        if is_for_training and super().get_train_dataloader.__func__ is not Trainer.get_train_dataloader:
            require_notional_batches(loader, steps.notional_batch, steps.accumulation_steps)
        return loader

    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.isobatch_steps.evaluating(kwargs.get("metric_key_prefix", "eval")):
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(
        self: Any, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Prediction:
        steps = self.isobatch_steps
        own_step = super().prediction_step

        def predict(batch: Any) -> Prediction:
            return cast(Prediction, own_step(model, batch, prediction_loss_only, *args, **kwargs))

        evaluation: Evaluation | None = steps.evaluation
        if evaluation is None:
            return predict(inputs)
        with replaced(steps, "evaluation", None):
            return evaluation.predict(predict, inputs, prediction_loss_only)


class _Innermost(Trainer):
    """Holds the methods that the script's class reaches through `super()`, in place of Hugging Face's own."""

    isobatch_steps: Steps

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        steps = self.isobatch_steps
        if steps.run is None:
            return super().training_step(model, inputs, num_items_in_batch)
        earlier_losses = steps.losses_in_update
        steps.losses_in_update += 1
        return run_training_step(steps.run, super().training_step, model, inputs, num_items_in_batch, earlier_losses)


@cache
def _adapted_class(original: type[Trainer]) -> type[Trainer]:
    """Return a subclass with the same name, in whose order of methods `_Innermost` comes just before `Trainer`."""
    bases = (_Outermost, _Innermost) if original is Trainer else (_Outermost, original, _Innermost)
    return type(original.__name__, bases, {"__module__": original.__module__})
