"""Splits the names of settings and metrics into words, by which their meaning is recognised."""

import re

VALIDATION_WORDS = frozenset({"val", "valid", "validation", "validate", "dev", "eval", "evaluate", "evaluation"})
TEST_WORDS = frozenset({"test", "testing"})
TRAINING_WORDS = frozenset({"train", "training", "trn"})


def words_of(name: str) -> list[str]:
    """Return the lower-case words of a name, so that `valLoss`, `val/loss` and `Val. loss` give the same ones."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    return re.findall(r"[a-z][a-z0-9]*", spaced.lower())
