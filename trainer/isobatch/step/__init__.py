"""Runs one micro-batch, undoes its side effects, and merges several micro-batches' losses, logs and outputs."""
