"""Turns a `Trainer`'s batch size and accumulation steps into one batch, for the length of a call of `train`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer, TrainingArguments

from isobatch.adapters.huggingface import _compat
from isobatch.errors import UsageError
from isobatch.patching import replaced


def notional_batch(args: TrainingArguments) -> int:
    """Return the examples of one update, on all devices together. It is the same during `train` and outside it."""
    return int(args.per_device_train_batch_size * args.gradient_accumulation_steps)


@contextmanager
def as_one_batch(trainer: Trainer) -> Iterator[None]:
    """Make the trainer load the notional batch at once in the block. Afterwards its arguments are the script's."""
    size = notional_batch(trainer.args)
    with (
        replaced(trainer.args, "per_device_train_batch_size", size),
        replaced(trainer.args, "gradient_accumulation_steps", 1),
        _compat.loading_batches_of(trainer, size),
    ):
        yield


def require_notional_batches(loader: Any, size: int, accumulation_steps: int) -> None:
    """Raise `UsageError` if a loader that a subclass has made would drop the script's accumulation."""
    sampler = getattr(loader, "batch_sampler", None)
    loaded = getattr(sampler, "batch_size", None) or getattr(loader, "batch_size", None)
    if accumulation_steps > 1 and loaded != size:
        found = "does not say how large its batches are" if loaded is None else f"has batches of {loaded}"
        raise UsageError(
            f"Each update must be loaded as one batch of {size} examples, which is per_device_train_batch_size times "
            f"gradient_accumulation_steps, but the loader from get_train_dataloader {found}. Take its batch size from "
            "self.args.per_device_train_batch_size there, or set gradient_accumulation_steps=1 and load whole updates."
        )
