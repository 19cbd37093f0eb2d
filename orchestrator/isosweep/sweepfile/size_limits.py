"""Refuses limits that no sweep could reach, which are slips of the keyboard.

These are checked as a sweep is launched or extended, and not by `Sweep` itself, so that every stored sweep opens.
"""

from collections.abc import Iterator

from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.yaml_reader import Location

_MAX_TRIALS = 10**9
_MAX_VALIDATIONS = 10**6
_MAX_DEVICES = 10**4


def absurd_limits(sweep: Sweep) -> Iterator[tuple[Location, str]]:
    """Yield each key whose value is too large, with a message."""
    no_limit = "Lower it, or leave it out for no limit."
    maxima: list[tuple[Location, float | None, int, str]] = [
        (("run_cap",), sweep.run_cap, _MAX_TRIALS, no_limit),
        (("limits", "full_trials"), sweep.limits.full_trials, _MAX_TRIALS, no_limit),
        (("training", "validations"), sweep.training.validations, _MAX_VALIDATIONS, "Lower it."),
        (("training", "devices"), sweep.training.devices, _MAX_DEVICES, "Lower it."),
    ]
    for location, value, maximum, fix in maxima:
        if value is not None and value > maximum:
            yield location, f"this may be at most {maximum:,}, and is {value:g}. {fix}"
    if sweep.ladder and sweep.ladder[-1] > _MAX_TRIALS * sweep.ladder[0]:
        message = f"a ladder's top budget may be at most {_MAX_TRIALS:,} times its lowest. Bring them closer."
        yield ("training", "budget"), message
