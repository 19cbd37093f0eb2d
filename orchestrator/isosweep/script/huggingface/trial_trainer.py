"""Holds what a trial does around a `Trainer`'s calls of `train`, `evaluate` and `predict`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from isobatch.adapters.huggingface.interface import SplitOptions, TrainerResume, adapt, seeded_evaluation, suspended
from isobatch.errors import LateAuditError, ResumeError
from isosweep.script import connection, stages, value_weights
from isosweep.script.checkpointer import go_back_after
from isosweep.script.huggingface import weights_recorder
from isosweep.script.huggingface.attach import TrialCallback
from isosweep.script.huggingface.folders import checkpoint_to_resume, own_folder
from isosweep.script.huggingface.metric_reporter import MetricReporter
from isosweep.script.session import Session, TrialStopped

_names = (f"trainer {index}" for index in itertools.count())


class TrialTrainer(TrainerCallback):
    """Adapts a trainer that has just been made, and stays among its callbacks to see what it logs."""

    def __init__(self, trainer: Any) -> None:
        info = connection.trial_info()
        self._trainer = trainer
        self._loader_workers = info["loader_workers"]
        options = SplitOptions(**info["limits"], **info["split_options"], objective_name=info["logged_metric"] or None)
        self._steps = adapt(trainer, options)
        self._reporter = MetricReporter(trainer, next(_names))
        self._session: Session | None = None
        """The session of the running or latest call of `train`."""
        self._resume: TrainerResume | None = None
        self._is_training = False
        self._is_evaluating = False
        self._awaits_first_batch = False
        trainer.callback_handler.callbacks.append(self)
        for name, stage in (("evaluate", "validate"), ("predict", "test")):
            setattr(trainer, name, self._evaluating(getattr(trainer, name), stage))

    def train(self, train: Callable[..., Any], resume_from_checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the `train` of Hugging Face's own class, as a part of the trial."""
        arguments = self._trainer.args
        arguments.output_dir = own_folder(arguments.output_dir)
        callback = TrialCallback(self._steps, commits_rows=False)
        self._session = callback.session
        self._resume = callback.resume
        self._steps.options.failed_modes = tuple(callback.session.failed_modes)
        self._is_training = True
        try:
            with callback.attached(), self._in_stage(stages.TRAINING):
                has_checkpoint = callback.resume.has_checkpoint
                start = checkpoint_to_resume(resume_from_checkpoint, arguments.output_dir, has_checkpoint)
                return train(start, *args, **kwargs)
        finally:
            self._is_training = False
            _end_evaluated_weights()

    def on_log(self, *_: Any, **given: Any) -> None:
        self._reporter.add(given["logs"])

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        """Copy the weights again, since an average or a schedule-free optimizer swaps others in inside `evaluate`."""
        if self._awaits_first_batch:
            self._awaits_first_batch = False
            self._record_weights()

    def _record_weights(self) -> None:
        weights_recorder.record(self._trainer, self._trainer.state.global_step if self._is_training else None)

    def _evaluating(self, method: Callable[..., Any], stage: str) -> Callable[..., Any]:
        """Return the method with its data seeded, its weights copied and its values reported."""

        @functools.wraps(method)
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            if self._is_evaluating:  # It calls itself for each of several data sets.
                return method(*args, **kwargs)
            trainer = self._trainer
            self._is_evaluating = self._awaits_first_batch = True
            try:
                self._record_weights()  # The script's `evaluate` need not call the loop over batches.
                with self._in_stage(self._name_stage(stage)), self._reporter.evaluation():
                    with seeded_evaluation(trainer, self._steps.ranks, self._loader_workers):
                        result = method(*args, **kwargs)
                    metrics = result if isinstance(result, Mapping) else getattr(result, "metrics", None)
                    self._reporter.add(metrics or {})
                return result
            finally:
                self._is_evaluating = self._awaits_first_batch = False
                if not self._is_training:
                    _end_evaluated_weights()

        return evaluate

    def _name_stage(self, stage: str) -> str:
        """Return which of `stages` an evaluation is in. Outside training, its `stage` is "validate" or "test"."""
        if self._is_training and self._resume is not None and self._resume.has_checkpoint:
            return stages.REHEARSAL  # A hook runs again, on weights that it never saw in the first attempt.
        if not self._trainer.state.global_step:
            return f"untrained {stage}"
        return stages.VALIDATION if self._is_training and stage == "validate" else stage

    @contextmanager
    def _in_stage(self, stage: str) -> Iterator[None]:
        """Run the trainer in the block, without the adapter for plain loops, and go back if the trial must."""
        try:
            with stages.declared(stage), suspended():
                yield
        except (LateAuditError, ResumeError) as error:
            if self._session is None:
                raise
            go_back_after(error, self._session, self._steps.ranks.gather)
            raise TrialStopped(is_pruned=False) from None  # The program must not catch it and go on with these weights.


def _end_evaluated_weights() -> None:
    """Take note that what a trainer logs from now on need not come from the latest copy of the weights."""
    if value_weights.latest is not None:
        value_weights.latest.is_current = False
