"""Writes a sweep file for a script, for `sweep init`. It reads the script's source, and never runs it.

`source/` parses the project and works out its constants, `inputs/` finds how the script takes its settings, and
`metrics/` finds what it reports. `draft.py` decides on the sweep, and `file_text.py` writes it as YAML.
"""
