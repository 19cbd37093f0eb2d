"""Runs inside a user's program. That may use another Python, so this needs only the standard library of 3.9."""
