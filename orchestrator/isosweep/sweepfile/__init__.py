"""Reads and validates sweep files, and defines what their parameters mean.

`loader.load` is the way in. It reads the text with `yaml_reader`, validates it as a `schema.Sweep`, and has `checks`
word the errors and warnings.
"""
