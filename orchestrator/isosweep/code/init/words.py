"""Splits the names of settings and metrics into words, by which their meaning is recognised."""

import re

VALIDATION_WORDS = frozenset({"val", "valid", "validation", "validate", "dev", "eval", "evaluate", "evaluation"})
TEST_WORDS = frozenset({"test", "testing"})
TRAINING_WORDS = frozenset({"train", "training", "trn"})

_JOINED_STAGE = re.compile(r"\b(train|valid|val|test|eval)(?=(data|loader|set|dl)\w*)")


def words_of(name: str) -> list[str]:
    """Return the lower-case words of a name, so that `valLoss`, `val/loss` and `Val. loss` give the same ones.

    A name such as `testloader` counts as two words.
    """
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    return re.findall(r"[a-z][a-z0-9]*", _JOINED_STAGE.sub(r"\1 ", spaced.lower()))
