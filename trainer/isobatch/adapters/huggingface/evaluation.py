"""Runs a `Trainer`'s `prediction_step` through the core, so that it fits and gives the whole batch's values."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from typing import Any

import torch

from isobatch.adapters.huggingface.generation import answering_with, generate_in_parts
from isobatch.adapters.huggingface.runtime import TrainerRun, on_host
from isobatch.runtime import Step

Prediction = tuple[Any, Any, Any]
"""What `prediction_step` returns: the loss, the logits and the labels. Each may be None."""

_FIELDS = ("loss", "logits", "labels")
_GENERATED = "isobatch_generated"
"""The field of a batch that carries its generated tokens to each micro-batch."""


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
        trainer = run.trainer
        inputs = on_host(inputs)  # Accelerate places evaluation batches, since a script's own loop may need that.

        def predict_part(micro_batch: Any) -> dict[str, Any]:
            tokens = micro_batch.pop(_GENERATED) if _GENERATED in micro_batch else None
            with run.forward_pass(), nullcontext() if tokens is None else answering_with(trainer.model, tokens):
                loss, logits, labels = prediction_step(micro_batch)
                if logits is not None and self._preprocess is not None:
                    logits = self._preprocess(logits, labels)
            fields = zip(_FIELDS, (loss, logits, labels), strict=True)
            return {name: value for name, value in fields if value is not None}

        position = (-1, next(self._batch_indices))  # It starts below 0, so no training step has the same one.
        loader_key = ("evaluate", self._name, is_loss_only)
        step = Step(trainer.state.global_step, position, loader_key, reads_output=not is_loss_only)
        with torch.no_grad():
            if getattr(trainer.args, "predict_with_generate", False) and not is_loss_only:
                tokens = generate_in_parts(run, prediction_step, inputs, step)
                inputs = inputs if tokens is None else {**inputs, _GENERATED: tokens}
            output = run.splitter.evaluate(predict_part, inputs, step)
        run.records.flush()
        if is_loss_only:
            output = run.splitter.runtime.ranks.broadcast(on_host(output))  # A rank without rows has no output.
        elif not trainer.args.batch_eval_metrics:
            output = on_host(output)  # The trainer keeps every batch's until the pass ends.
        return output.get("loss"), output.get("logits"), output.get("labels")
