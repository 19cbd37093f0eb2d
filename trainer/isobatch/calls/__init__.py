"""Fits each outermost module call of a training loop into memory, without running the loop's own code twice."""
