from isosweep.api.control import apply_action as steer  # OLD NAME

__all__ = ["steer"]
