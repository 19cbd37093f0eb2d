"""Builds the page of a sweep, which `sweep report` writes and `sweep dashboard` serves."""
