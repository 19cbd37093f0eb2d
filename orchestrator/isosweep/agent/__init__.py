"""The agent leases trials from the controller, and runs each in a new process on this machine's devices."""
