"""What runs inside a user's program. That may be another Python's, so this needs only the standard library of 3.9."""
