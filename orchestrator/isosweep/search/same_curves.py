"""Notices when different settings give the very same curve, which shows that the code does not use a parameter."""

from collections.abc import Iterable

from isosweep.protocol.records import TrialWithCurve
from isosweep.sweepfile.parameters import value_key
from isosweep.sweepfile.schema import Sweep

_MAX_NAMES = 5

_Curve = tuple[float, ...]


class SameCurves:
    """Remembers the first trial that gave each curve.

    A single value or a flat curve may well come twice by chance, as an accuracy does. So that counts only while it is
    all that the sweep has given.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._first_by_curve: dict[_Curve, TrialWithCurve] = {}
        self.warning: str | None = None
        """What to tell the user about the first two trials that have the same curve, if any have."""

    def observe(self, trial: TrialWithCurve) -> None:
        """Take in a trial, which counts once it has stopped with a value."""
        has_stopped = trial.state in ("complete", "pruned", "paused") and trial.value is not None
        if self.warning or not has_stopped or trial.repeat_of is not None:
            return
        curve = tuple(trial.curve) or (trial.value or 0,)
        first = self._first_by_curve.setdefault(curve, trial)
        may_be_chance = len(set(curve)) == 1 and len(self._first_by_curve) > 1
        names = _differing_names(first, trial)
        if names and not may_be_chance:
            self.warning = self._describe(first, trial, names)

    def _describe(self, first: TrialWithCurve, second: TrialWithCurve, names: list[str]) -> str:
        listed = ", ".join(names[:_MAX_NAMES]) + (" and more" if len(names) > _MAX_NAMES else "")
        what = "curve" if len(second.curve) > 1 else "value"
        if self._sweep.recipe:
            fix = "Check that the recipe reads those names from its config."
        else:
            fix = f"Check that the script uses them. `sweep logs {second.number}` shows its command."
        return (
            f"Trials {first.number} and {second.number} differ in {listed}, but gave the very same {what} of "
            f"{self._sweep.objective.name}. So those parameters may not reach the code. {fix}"
        )


def describe_same_curves(sweep: Sweep, trials: Iterable[TrialWithCurve]) -> str | None:
    """Return a warning if two of the trials have different settings and the very same curve."""
    same_curves = SameCurves(sweep)
    for trial in trials:
        same_curves.observe(trial)
    return same_curves.warning


def _differing_names(first: TrialWithCurve, second: TrialWithCurve) -> list[str]:
    names = dict.fromkeys([*first.params, *second.params])
    return [name for name in names if value_key(first.params.get(name)) != value_key(second.params.get(name))]
