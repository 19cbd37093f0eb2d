"""Cuts the module calls of a plain loop to fit, with or without Accelerate or Fabric."""
