"""Hyperparameter sweeps whose results do not depend on the machine. The interface is the `sweep` command."""

from isosweep.script.reporting import report

__all__ = ["report"]
