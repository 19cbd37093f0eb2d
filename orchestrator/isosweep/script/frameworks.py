"""Names what a program may train with, and tells the trial which it is, so that its advice fits the script."""

from __future__ import annotations

from functools import cache

from isosweep.script import connection

LIGHTNING = "lightning"
HUGGING_FACE = "huggingface"
LOOP = "loop"
"""The program's own loop, with or without Accelerate or Fabric."""


@cache
def report(name: str) -> None:
    """Tell the trial, once, that this process uses that framework."""
    connection.call_trial("framework", name=name)
