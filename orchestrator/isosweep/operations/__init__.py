"""Launches, follows, finds and controls a sweep, and prints nothing. The commands and the Python API are built on it.

Import the module that you need: `results` reads a sweep without loading the controller, which `launch` does load.
"""
