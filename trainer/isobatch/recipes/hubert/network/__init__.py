"""Runs the forward pass over the weights of torchaudio's HuBERT model."""
