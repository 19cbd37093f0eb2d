"""Adapts Hugging Face's `Trainer` to the core."""
