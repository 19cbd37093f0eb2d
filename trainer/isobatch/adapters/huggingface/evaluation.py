"""Runs a `Trainer`'s `prediction_step` through the core, so that it fits and gives the whole batch's values."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch


from isobatch.adapters.huggingface.runtime import TrainerRun
from isobatch.runtime import Step

Prediction = tuple[Any, Any, Any]
"""What `prediction_step` returns: the loss, the logits and the labels. Each may be None."""

_FIELDS = ("loss", "logits", "labels")


class Evaluation:
    """Runs the batches of one pass over an evaluation or test set.

    Args:
        get_run: Returns the run. It is called only at a batch, when the trainer has moved and converted the model.
        name: The prefix of the pass's metrics, which tells its data set from the others.
        preprocess: The trainer's `preprocess_logits_for_metrics`. It runs on each micro-batch, since it is there to
            keep large logits from piling up.
    """

    def __init__(
        self, get_run: Callable[[], TrainerRun], name: str, preprocess: Callable[[Any, Any], Any] | None
    ) -> None:
        self._get_run = get_run
        self._name = name
        self._preprocess = preprocess
        self._batch_indices = count()

    def predict(self, prediction_step: Callable[[Any], Prediction], inputs: Any, is_loss_only: bool) -> Prediction:
        """Return what `prediction_step(inputs)` would with unlimited memory, on every rank."""
        run = self._get_run()

        def predict_part(micro_batch: Any) -> dict[str, Any]:
            with run.forward_pass():
                loss, logits, labels = prediction_step(micro_batch)
                if logits is not None and self._preprocess is not None:
                    logits = self._preprocess(logits, labels)
            fields = zip(_FIELDS, (loss, logits, labels), strict=True)
            return {name: value for name, value in fields if value is not None}

        # The position starts below 0, so no training step has the same one.
        position = (-1, next(self._batch_indices))
        key = ("evaluate", self._name, is_loss_only)
        step = Step(run.trainer.state.global_step, position, key, reads_output=True)
        with torch.no_grad():
            output = run.splitter.evaluate(predict_part, inputs, step)
        run.records.flush()
        return output.get("loss"), output.get("logits"), output.get("labels")
