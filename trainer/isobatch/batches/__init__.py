"""Treats a batch as rows: finds them in any container, and chooses the rows of each micro-batch."""
