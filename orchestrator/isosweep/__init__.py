"""Hyperparameter sweeps whose results do not depend on the machine. The interface is the `sweep` command."""
