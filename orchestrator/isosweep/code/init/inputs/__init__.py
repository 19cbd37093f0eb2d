"""Finds how a script takes its settings. `detection.py` tries each way, and the other files hold one each."""
