"""Runs a user's program as a child of the trial's process, and answers its calls."""
