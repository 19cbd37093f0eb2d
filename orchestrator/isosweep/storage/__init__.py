"""Sweeps, trials and attempts, in the same database as the Optuna studies."""
