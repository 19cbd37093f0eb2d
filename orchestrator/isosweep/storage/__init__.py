"""Stores sweeps, trials, attempts, reports and checkpoint lists, in the same database as the Optuna studies."""
