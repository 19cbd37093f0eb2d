"""Connects a program's own training loop to its trial."""
