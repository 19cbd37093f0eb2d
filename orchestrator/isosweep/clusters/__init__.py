"""Asking a cluster to run agents. The cluster places them, and starts them again."""
