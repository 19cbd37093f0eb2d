"""What runs inside a trial's process. The agent imports only `job`, `channel` and `entry`, which load no torch."""
