"""Serves the page of each sweep live, with the logs and the agents."""
