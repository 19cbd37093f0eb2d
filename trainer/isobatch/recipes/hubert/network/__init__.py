"""Defines HuBERT's network: its weights, their initial values and the forward pass."""
