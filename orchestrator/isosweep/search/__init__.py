"""The Optuna study: what to try next, and which trials to stop."""
