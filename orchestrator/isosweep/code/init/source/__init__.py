"""Parses a script and the modules that it imports, and answers questions about their names and values."""
