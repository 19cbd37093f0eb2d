"""Says what repeating the leaders over seeds has shown, and which of them cannot be told apart."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from statistics import mean, variance

from scipy import special

from isosweep.analysis.formatting import format_count, format_number
from isosweep.protocol.records import Leader
from isosweep.storage.leaders import count_failures

_SIGNIFICANCE = 0.05


def tied_with_best(leaders: Sequence[Leader]) -> list[int]:
    """Return the numbers of the other leaders that cannot be told apart from the first."""
    return [other.trial for other in leaders[1:] if not _are_different(leaders[0], other)]


def seed_changed_nothing(leaders: Sequence[Leader]) -> bool:
    """Return whether each leader gave the same value on all of its seeds."""
    return all(leader.std == 0 and not count_failures(leader) for leader in leaders)


def describe_repeats(leaders: Sequence[Leader], metric: str) -> Iterator[str]:
    """Give sentences on the first leader's mean and spread, on whether its lead is real, and on any failures."""
    if leaders[0].mean is not None:
        yield from _describe_lead(leaders, metric)
    elif count_failures(leaders[0]):
        yield "No leader gave a value on any new seed."
    else:
        yield f"No repeat of trial {leaders[0].trial} ran to its end. `sweep retry` runs one again."
    for leader in leaders:
        counts = {"diverged": leader.diverged, "failed": leader.failed}
        failures = [f"{verb} on {format_count(count, 'seed')}" for verb, count in counts.items() if count]
        if failures:
            yield f"Trial {leader.trial} {' and '.join(failures)}, which counts against it."


def _describe_lead(leaders: Sequence[Leader], metric: str) -> Iterator[str]:
    best, *others = leaders
    spread = "" if best.std is None else f", with a standard deviation of {best.std:.2g}"
    seeds = format_count(len(best.values), "new seed")
    yield f"Over {seeds}, trial {best.trial} has a mean {metric} of {format_number(best.mean)}{spread}."
    if seed_changed_nothing(leaders):
        yield (
            "The seed changed nothing, so this shows nothing of chance. If the code fixes its own seed, have it use a "
            "parameter named seed."
        )
    elif tied := tied_with_best(leaders):
        yield f"It cannot be told apart from trial {', '.join(map(str, tied))}. More seeds may show which is better."
    elif others:
        yield "Its lead over the other leaders is clear."


def _are_different(first: Leader, second: Leader) -> bool:
    """Return whether one failed more often, or a paired t-test over their common seeds tells the two apart."""
    if count_failures(first) != count_failures(second):
        return True
    seeds = first.values.keys() & second.values.keys()
    if len(seeds) < 2:
        return False
    # Fractions neither overflow nor round to 0, whatever the size of the values.
    differences = [Fraction(first.values[seed]) - Fraction(second.values[seed]) for seed in seeds]
    squared_error = variance(differences) / len(seeds)
    critical_t = Fraction(float(special.stdtrit(len(seeds) - 1, 1 - _SIGNIFICANCE / 2)))
    return mean(differences) ** 2 > critical_t**2 * squared_error
