"""Uses the private names of torchmetrics and transformers, and one attribute name of Lightning's."""

from collections.abc import Callable, Iterable
from typing import Any

HYPERPARAMETERS_ATTRIBUTE = "_hparams"
"""The attribute in which a Lightning module or data module keeps what `hparams` returns."""

# torchmetrics


def set_forward_result(metric: Any, result: Any) -> None:
    """Replace the result of the metric's latest call, which is what Lightning logs for the step."""
    metric._forward_cache = result


def set_metric_state(metric: Any, state: dict[str, Any], update_count: int) -> None:
    """Give the metric a saved `metric_state` and `update_count`."""
    vars(metric).update(state, _update_count=update_count, _computed=None)


def metric_reductions(metric: Any) -> Any:
    """Return the function that combines the ranks' values of each of the metric's states, or None if there is none."""
    return metric._reductions


def merge_metric_state(metric: Any, state: dict[str, Any]) -> None:
    """Merge another `metric_state` into the metric's own. The public `merge_state` refuses many metrics."""
    metric._reduce_states(state)


# transformers

CAPTURING_HOOKS_FLAG = "_output_capturing_hooks_installed"
"""The attribute by which a model knows that it has added the hooks that collect its hidden states and attentions."""


def copy_encodings(source: object, target: Any, rows: Iterable[int]) -> None:
    """If `source` is a tokenizer's output, give `target` what `word_ids()` and its kin read for those rows."""
    encodings = getattr(source, "_encodings", None)
    if encodings:
        target._encodings = [encodings[row] for row in rows]


def enable_layer_checkpointing(layer: Any, run: Callable[..., Any]) -> None:
    """Make a layer of a Hugging Face model call `run(forward, *args)` instead of `forward(*args)` in training."""
    layer.gradient_checkpointing = True
    layer._gradient_checkpointing_func = run


def disable_layer_checkpointing(layer: Any) -> None:
    """Make a layer of a Hugging Face model call its `forward` directly again."""
    layer.gradient_checkpointing = False
    del layer._gradient_checkpointing_func
