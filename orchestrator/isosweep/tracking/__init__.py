"""Gives Weights & Biases a native sweep, and one run for each trial. A failure of W&B never fails a trial."""
