"""Holds every use of a private name of transformers or Accelerate, and looks for those names at start-up."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import transformers.trainer
from torch import nn
from transformers import Trainer, TrainingArguments

from isobatch import private_names
from isobatch.errors import UsageError
from isobatch.patching import replaced

TESTED = {"transformers": "5.27.1", "accelerate": "1.16.0"}
NAMES: private_names.Names = {
    "transformers.trainer": "skip_first_batches",
    "transformers:Trainer": "_init_training_state _load_rng_state _run_epoch _inner_training_loop",
    "transformers:Trainer()": "_globalstep_last_logged _total_loss_scalar _tr_loss _train_batch_size",
    "transformers:TrainingArguments()": "_n_gpu",
    "accelerate:Accelerator()": "_original_forward",
}


@cache
def require_private_names() -> None:
    """Raise `UsageError` if the installed transformers or Accelerate lacks a name that this module uses."""
    missing = private_names.missing_names(NAMES)
    if problems := private_names.explain(missing, "isobatch cannot adapt its Trainer", TESTED):
        raise UsageError(" ".join(problems))


def use_one_gpu(args: TrainingArguments) -> None:
    """Keep a process that sees several GPUs from using DataParallel, and from multiplying its batch sizes."""
    if args.n_gpu > 1:
        args._n_gpu = 1


def loading_batches_of(trainer: Trainer, size: int) -> AbstractContextManager[None]:
    """Return a context in which the training loader that the trainer makes has that batch size."""
    return replaced(trainer, "_train_batch_size", size)


def around_training_loop(trainer: Trainer, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run the trainer's loop in that context. By then `train` has made the model, and settled the arguments."""
    loop = trainer._inner_training_loop

    def run_loop(batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        with context():
            return loop(trainer._train_batch_size, *args, **kwargs)

    vars(trainer)["_inner_training_loop"] = run_loop


@contextmanager
def without_autocast(models: Iterable[nn.Module]) -> Iterator[None]:
    """Take away, in the block, the autocast in which Accelerate has wrapped each model's `forward`."""
    with ExitStack() as stack:
        for model in models:
            if "_original_forward" in vars(model):
                stack.enter_context(replaced(model, "forward", model._original_forward))
        yield


def running_totals(trainer: Any) -> dict[str, float]:
    """Return what the trainer has added up for its next row of logs, and for the mean loss at its end."""
    return {
        "loss": trainer._tr_loss.item(),
        "logged_loss": trainer._total_loss_scalar,
        "logged_at": trainer._globalstep_last_logged,
        "flos": trainer.current_flos,
    }


def set_running_totals(trainer: Any, totals: dict[str, Any]) -> None:
    """Give the trainer what `running_totals` returned."""
    trainer._tr_loss.fill_(totals["loss"])
    trainer._total_loss_scalar = totals["logged_loss"]
    trainer._globalstep_last_logged = totals["logged_at"]
    trainer.current_flos = totals["flos"]


def skipping_batches_with(trainer: Trainer, skip: Callable[[Any, int], Any]) -> AbstractContextManager[None]:
    """Return a context in which the trainer resumes an epoch with the loader that `skip(loader, count)` returns."""
    if hasattr(trainer, "get_resumed_dataloader"):
        return replaced(trainer, "get_resumed_dataloader", skip)
    return replaced(transformers.trainer, "skip_first_batches", skip)  # Earlier versions call this themselves.


@contextmanager
def starting_at(trainer: Any, epoch: int, batch: int) -> Iterator[None]:
    """Make the loop that runs in the block start at that batch of that epoch, and load nothing more for it."""
    init_training_state = trainer._init_training_state
    run_epoch = trainer._run_epoch

    def init_at_position(*args: Any, **kwargs: Any) -> tuple[int, int]:
        init_training_state(*args, **kwargs)
        return epoch, batch

    def run_as_resumed(**arguments: Any) -> Any:
        if arguments["epoch"] != epoch:
            return run_epoch(**arguments)
        with replaced(trainer.args, "ignore_data_skip", False):
            return run_epoch(**arguments | {"resume_from_checkpoint": ""})  # It skips batches only if that is not None.

    with (
        replaced(trainer, "_init_training_state", init_at_position),
        replaced(trainer, "_run_epoch", run_as_resumed),
        replaced(trainer, "_load_rng_state", lambda checkpoint: None),
    ):
        yield
