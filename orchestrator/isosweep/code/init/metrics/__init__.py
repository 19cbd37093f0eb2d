"""Finds the metrics that a script logs or prints, and ranks them."""
