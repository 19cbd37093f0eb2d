"""Decides with Optuna which parameters to try next (`samplers`) and which trials to stop early (`pruners`)."""
