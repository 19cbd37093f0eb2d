"""Turns a `Trainer`'s batch size and accumulation steps into one batch, for the length of a call of `train`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from isobatch.adapters.huggingface import _compat
from isobatch.data.group_collate import GroupCollate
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
    """Raise `UsageError` if a loader that the script has made would drop the script's accumulation."""
    sampler = getattr(loader, "batch_sampler", None)
    sizes = [getattr(sampler, name, None) for name in ("effective_batch_size", "batch_size")]
    loaded = next(filter(None, sizes), getattr(loader, "batch_size", None))
    if accumulation_steps > 1 and loaded != size:
        found = "does not say how large its batches are" if loaded is None else f"has batches of {loaded}"
        raise UsageError(
            f"Each update must be loaded as one batch of {size} examples, which is per_device_train_batch_size times "
            f"gradient_accumulation_steps, but the loader from get_train_dataloader {found}. Take its batch size from "
            "self.args.per_device_train_batch_size there, or set gradient_accumulation_steps=1 and load whole updates."
        )


def guard_collator(loader: Any, size: int, accumulation_steps: int) -> None:
    """Make a loader raise `UsageError` if its collator takes only the single examples that the script gives it."""
    loader = getattr(loader, "base_dataloader", loader)
    collates = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    if size == accumulation_steps > 1 and collates and not isinstance(loader.collate_fn, GroupCollate):
        loader.collate_fn = GroupCollate(loader, 1, size, partial(_collator_refusal, size))


def refuse_changed_accumulation(args: TrainingArguments) -> None:
    """Raise `UsageError` if the script has set `gradient_accumulation_steps` inside `as_one_batch`."""
    if args.gradient_accumulation_steps != 1:
        raise UsageError(
            f"gradient_accumulation_steps was set to {args.gradient_accumulation_steps} during train, when each update "
            "was being loaded as one batch already. Set it before train, and call train once for each value."
        )


def _collator_refusal(size: int, cause: str, remedy: str) -> UsageError:
    return UsageError(
        f"With per_device_train_batch_size=1 and gradient_accumulation_steps={size}, each {size} examples run as one "
        f"batch, which is cut to fit. They cannot be joined here, since {cause}. {remedy}. The collate_fn is the "
        "Trainer's data_collator."
    )
