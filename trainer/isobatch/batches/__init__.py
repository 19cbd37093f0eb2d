"""Batches as rows: finding them, choosing the cuts, and putting outputs back together."""
