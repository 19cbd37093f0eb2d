"""Joins the core to PyTorch Lightning. `isobatch.Trainer` is built from these parts."""
