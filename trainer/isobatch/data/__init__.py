"""Reads torch's loaders, and loads a rank's rows of each batch under seeds that follow from its place in the run."""
