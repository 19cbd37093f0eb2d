"""Decides which files of weights are a trial's own, in folders that several trials share."""
