"""Checkpoints from which a run goes on as if it had never stopped, on any machine."""
