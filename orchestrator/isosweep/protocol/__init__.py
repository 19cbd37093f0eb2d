"""Defines the JSON messages between the controller, agents and commands.

Field names are sent, and a message ignores fields that it does not know. So a field is never renamed, and a new one has
a default.
"""
