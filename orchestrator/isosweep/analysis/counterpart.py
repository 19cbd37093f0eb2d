"""Finds the training metric that goes with a validation metric, such as `train/loss` for `val/loss`."""

import re
from collections.abc import Iterable

_VALIDATION = {"val", "valid", "validation", "eval", "evaluation", "dev", "test"}
_TRAINING = {"train", "training", "trainer", "trn", "tr"}
_IGNORED = {"epoch", "step", "batch", "best", "avg", "mean", "dataloader", "idx"}


def find_counterpart(metric: str, names: Iterable[str]) -> str | None:
    """Return the name that measures the same on the training data, or else the training loss, or else None.

    If `metric` is itself measured on the training data, its counterpart is the validation metric.
    """
    own_words = _words(metric)
    wanted, unwanted = (_VALIDATION, _TRAINING) if own_words & _TRAINING else (_TRAINING, _VALIDATION)
    ranks = {}
    for name in names:
        words = _words(name)
        quantity = _quantity(words)
        likeness = [bool(quantity) and quantity == _quantity(own_words), quantity == {"loss"}, "loss" in quantity]
        if name != metric and any(likeness) and not words & unwanted:
            ranks[name] = (likeness.index(True), not words & wanted, "step" in words, len(name))
    return min(ranks, key=lambda name: ranks[name], default=None)


def _words(name: str) -> set[str]:
    """Return the words of a name in lower case, however they are joined."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])", name)}


def _quantity(words: set[str]) -> set[str]:
    """Return the words that say what is measured, and not where or when."""
    return words - _VALIDATION - _TRAINING - _IGNORED
