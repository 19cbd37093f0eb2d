"""Measuring what fits on a device."""
