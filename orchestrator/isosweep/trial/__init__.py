"""Runs inside a trial's process. The modules that the agent imports, such as `messages` and `main`, load no torch."""
