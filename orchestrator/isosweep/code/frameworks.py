"""Guesses from a program's text what it trains with. The guess only chooses a warning's words."""

import re
from enum import Enum, auto

IMPORT = rb"(?m)^[^#\n]*\b(import|from)\b[^#\n]*\b(%b)\b"
"""Matches a line that imports one of the names that are put in place of %b."""
_IMPORTS_LIGHTNING = re.compile(IMPORT % rb"(pytorch_)?lightning")
_IMPORTS_HUGGING_FACE = re.compile(IMPORT % rb"transformers|trl|sentence_transformers")
_OWN_TRAINER_CLASS = re.compile(rb"\bclass (\w*Trainer)(?:\((?:object)?\))?:")
_RUNS_BACKWARD = re.compile(rb"\.backward\(|\bfit_to_memory\b")


class Framework(Enum):
    """Names what runs a program's training loop."""

    LIGHTNING = auto()
    HUGGING_FACE = auto()
    OWN_LOOP = auto()
    """The program's own loop, with or without Accelerate or Fabric."""


def guess_framework(text: bytes) -> Framework | None:
    """Return what the program with this source trains with, or None if its source does not show that."""
    own_classes = set(_OWN_TRAINER_CLASS.findall(text))
    named = set(re.findall(rb"\b\w*Trainer\b", text)) - own_classes
    called = set(re.findall(rb"\b(\w*Trainer)\(", text)) - own_classes
    if _IMPORTS_LIGHTNING.search(text) and (named or b"LightningCLI" in text):
        return Framework.LIGHTNING
    if _IMPORTS_HUGGING_FACE.search(text) and (called or b"TrainingArguments" in text):
        return Framework.HUGGING_FACE
    return Framework.OWN_LOOP if _RUNS_BACKWARD.search(text) else None
