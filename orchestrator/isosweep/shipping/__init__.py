"""Packs a project or a Python function at the launch, and unpacks it for an agent.

The controller only stores the archive, in `isosweep.storage.code_store`, and never opens it.
"""
