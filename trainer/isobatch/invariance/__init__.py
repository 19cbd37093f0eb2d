"""Checking that a module's gradient does not depend on how its batch is cut, and saying why when it does."""
