"""Sweep files: reading them, their schema, and what their parameters mean."""
