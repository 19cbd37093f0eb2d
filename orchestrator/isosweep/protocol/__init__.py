"""Defines the JSON messages between the controller, agents and commands.

Each side sends `isobatch.PROTOCOL` and refuses any other number, so raise that with any change to these messages.
"""
