"""Says which versions of its packages a sweep's trials ran with, and where they differed."""

from collections import defaultdict
from collections.abc import Sequence

from isosweep.protocol.packages import releases_in
from isosweep.protocol.records import TrialRecord

_MAX_TRIALS_NAMED = 8

TrialsByVersion = dict[str, list[int]]


def trials_by_package(trials: Sequence[TrialRecord]) -> dict[str, TrialsByVersion]:
    """Return, for each package, the numbers of the trials that ran with each of its versions.

    A trial whose attempts had several versions is under each. One that failed or was cancelled gave no result, and is
    left out.
    """
    by_package: dict[str, TrialsByVersion] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        if trial.state in ("failed", "cancelled"):
            continue
        for name, versions in (trial.packages or {}).items():
            for version in releases_in(versions):
                by_package[name][version].append(trial.number)
    return dict(sorted(by_package.items()))


def describe_package_differences(trials: Sequence[TrialRecord]) -> str | None:
    """Return a warning that names each package of which the trials ran several versions, or None if there is none."""
    differences = []
    for name, by_version in trials_by_package(trials).items():
        if len(by_version) > 1:
            versions = [f"{version} ({_name_trials(numbers)})" for version, numbers in by_version.items()]
            differences.append(f"{name} {' and '.join(versions)}")
    if not differences:
        return None
    return (
        f"The trials ran with different versions of their packages: {'; '.join(differences)}. "
        "If that affects results, their values do not compare."
    )


def _name_trials(numbers: Sequence[int]) -> str:
    named = ", ".join(map(str, numbers[:_MAX_TRIALS_NAMED]))
    others = len(numbers) - _MAX_TRIALS_NAMED
    more = f" and {others} more" if others > 0 else ""
    return f"{'trial' if len(numbers) == 1 else 'trials'} {named}{more}"
