"""Weights & Biases: a native sweep, and one run per trial. Its failures never fail a trial."""
