"""Connects an `isobatch.Trainer` to its trial's `Session`. These modules import Lightning, unlike the others."""
