"""Patches other people's libraries inside a program. `script.import_hooks` says when each patch is applied."""
