"""The agent: leases trials, and runs each in a fresh, warm process on this machine's devices."""
