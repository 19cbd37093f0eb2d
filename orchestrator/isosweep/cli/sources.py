from isosweep.api.results import open_results as results  # OLD NAME

__all__ = ["results"]
