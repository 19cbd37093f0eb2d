"""These modules ask a cluster to run agents. The cluster places them, and starts them again when they are lost."""
