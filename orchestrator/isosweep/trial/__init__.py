"""What runs inside a trial's process. `job` and `entry` are all that the agent imports, and they load no torch."""
