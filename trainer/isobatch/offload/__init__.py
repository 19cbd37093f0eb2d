"""Keeps what autograd saves outside the device's memory until the backward pass needs it."""
