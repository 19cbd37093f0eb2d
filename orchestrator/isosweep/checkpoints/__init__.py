"""Stores a trial's checkpoints: on the controller, at a `checkpoint_url`, or in the folder of `sweep train`."""
