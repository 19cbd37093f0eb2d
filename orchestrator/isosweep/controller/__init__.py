"""Holds the controller, which schedules trials and is the database's only writer, and the HTTP API in front of it."""
