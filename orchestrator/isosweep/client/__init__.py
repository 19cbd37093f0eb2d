"""Calling a controller."""
