"""Turns one notional batch into one gradient: plans its split, runs the micro-batches and checks the result."""
