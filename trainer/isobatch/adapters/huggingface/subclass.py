"""Makes the subclass of a script's `Trainer` whose methods call `Steps`, which the trainer has as `isobatch_steps`."""

from functools import cache
from typing import Any

from torch import nn
from transformers import Trainer

from isobatch.adapters.huggingface.notional_batch import notional_batch
from isobatch.adapters.huggingface.one_process import hide_processes, one_process
from isobatch.patching import replaced


@cache
def adapted_class(original: type[Trainer]) -> type[Trainer]:
    """Return a subclass with the same name, in whose order of methods `_Innermost` comes just before `Trainer`."""
    bases = (_Outermost, _Innermost) if original is Trainer else (_Outermost, original, _Innermost)
    return type(original.__name__, bases, {"__module__": original.__module__})


def has_own_training_step(trainer: Trainer) -> bool:
    """Return whether the script has given the trainer a `training_step`, which need not call Hugging Face's."""
    classes = type(trainer).__mro__
    own_classes = classes[classes.index(_Outermost) + 1 : classes.index(_Innermost)]
    return any("training_step" in vars(each) for each in (trainer, *own_classes))


class _Outermost:
    """Holds the methods that run before those of the script's class."""

    isobatch_steps: Any
    args: Any

    @property
    def _script_class(self) -> Any:
        return super()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.args, "auto_find_batch_size", False):  # It would change the notional batch.
            return self._script_class.train(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        self._script_class.create_accelerator_and_postprocess()
        hide_processes(self.isobatch_steps.trainer)

    def get_total_train_batch_size(self, args: Any) -> int:
        return notional_batch(args)

    def get_train_dataloader(self) -> Any:
        return self.isobatch_steps.make_training_loader(self._script_class.get_train_dataloader)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.isobatch_steps.run_update(self._script_class.training_step, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self.isobatch_steps.evaluating(kwargs.get("metric_key_prefix", "eval")):
            return self._script_class.evaluation_loop(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.isobatch_steps.predict(self._script_class.prediction_step, *args, **kwargs)

    def store_flos(self) -> None:
        with one_process(self.isobatch_steps.trainer.accelerator):  # Each rank has counted the whole batches.
            self._script_class.store_flos()

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        run = self.isobatch_steps.run
        if run is None or not run.records.hold_log(logs):
            self._script_class.log(logs, *args, **kwargs)


class _Innermost(Trainer):
    """Holds the method that the script's class reaches through `super()`, in place of Hugging Face's own."""

    isobatch_steps: Any

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        own_step = super().training_step
        return self.isobatch_steps.backward(lambda batch: own_step(model, batch, num_items_in_batch), inputs)
