"""Runs the step once on the whole batch, and only the layers that treat rows independently in parts."""
