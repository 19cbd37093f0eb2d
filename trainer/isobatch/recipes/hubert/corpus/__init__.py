"""Turns audio files into a cached corpus of clips, with a label for each frame."""
