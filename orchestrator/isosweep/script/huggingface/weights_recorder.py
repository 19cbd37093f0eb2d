"""Copies the weights of a `Trainer`'s evaluations for `value_weights`, which saves them for `from_pretrained`."""

from __future__ import annotations

import errno
import functools
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils import WEIGHTS_NAME

from isosweep.script import connection, value_weights
from isosweep.script.weight_copies import move_to_host, updates_by_fingerprint


def record(trainer: Any, updates: int | None) -> None:
    """Copy the weights as they are now, on rank 0. `updates` is how many have made them, if that is known.

    Of a PEFT model only what is trained is copied, since only the adapter is saved.
    """
    value_weights.latest = None
    if not connection.is_rank_zero():
        return
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    parameters = model.named_parameters(remove_duplicate=False) if hasattr(model, "peft_config") else ()
    base_names = {name for name, parameter in parameters if not parameter.requires_grad}
    copies = {name: weight for name, weight in model.state_dict().items() if name not in base_names}
    fingerprint = move_to_host(copies)
    if updates is not None:
        updates_by_fingerprint[fingerprint] = updates
    tokenizer = trainer.processing_class
    if tokenizer is None:
        tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    write = functools.partial(_write, weakref.ref(model, _forget), copies, tokenizer)
    value_weights.latest = value_weights.Weights(write, updates_by_fingerprint.get(fingerprint), suffix="")


def keep_last_weights(trainer: Any) -> None:
    """Keep the weights with which training ends, if none are known to have given the value, as for a training loss."""
    if value_weights.latest is None:
        record(trainer, None if trainer.args.load_best_model_at_end else trainer.state.global_step)
    if value_weights.latest is not None and connection.call_trial("lacks_weights").get("answer"):
        value_weights.save(value_weights.latest, value=None, gave_value=False)


def _forget(model: weakref.ref[Any]) -> None:
    """Drop the copy of a model that the script has deleted, as it does to make room for the next."""
    value_weights.latest = None


def _write(get_model: weakref.ref[Any], copies: dict[str, Any], tokenizer: Any, folder: Path) -> None:
    model: Any = get_model()
    weights = {**model.state_dict(), **copies}
    folder.mkdir()
    try:
        if hasattr(model, "save_pretrained") and (hasattr(model, "config") or hasattr(model, "peft_config")):
            model.save_pretrained(folder, state_dict=weights)
        else:
            torch.save(weights, folder / WEIGHTS_NAME)
    except SafetensorError as error:
        if "I/O error" not in str(error):
            raise
        raise OSError(errno.EIO, f"{os.strerror(errno.EIO)} ({error})") from None
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
