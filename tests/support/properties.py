"""Gives the Hypothesis settings under which a test tries the same examples in every run.

Set PROPERTY_EXAMPLES_FACTOR=50, say, to try that many times as many.

Strategies should keep their integers under 100, and make other numbers from those. For larger integers and for floats,
Hypothesis also draws constants from whichever modules are imported, so the examples would depend on the other tests.
"""

import os

from hypothesis import HealthCheck, settings

FACTOR = int(os.environ.get("PROPERTY_EXAMPLES_FACTOR", 1))


def seeded(examples, **other_settings):
    """Return the settings for that many examples. None of them depends on the machine's speed."""
    return settings(
        max_examples=examples * FACTOR,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
        **other_settings,
    )
