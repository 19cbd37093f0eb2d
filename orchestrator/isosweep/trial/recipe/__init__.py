"""Builds a recipe, and trains or measures it in the trial's own process."""
