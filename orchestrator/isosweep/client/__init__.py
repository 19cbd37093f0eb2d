"""Holds the clients that call a controller over HTTP, as an agent or as a command."""
