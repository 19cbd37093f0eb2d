"""Holds `isosweep.launch` and `isosweep.load`, and the sweep that they return to a script or a notebook."""
