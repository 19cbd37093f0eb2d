"""Makes sure that every agent runs the launcher's code on the launcher's data, by shipping it or by comparing it.

The controller only stores a shipped archive, in `isosweep.storage.code_store`, and never opens it.
"""
