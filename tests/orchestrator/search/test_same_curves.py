"""Different settings that give the very same curve are pointed out, and chance is not."""

import pytest

from isosweep.protocol.records import TrialWithCurve
from isosweep.search.same_curves import describe_same_curves
from support.service import sweep


@pytest.mark.parametrize(
    ("results", "pair"),
    [
        ([(1, [3, 2]), (2, [3, 1]), (3, [3, 2])], "0 and 2"),
        ([(1, [7]), (2, [7]), (3, [8])], "0 and 1"),
        ([(1, [3, 2]), (2, [3, 2.0000001])], None),
        ([(1, [3, 2]), (1, [3, 2])], None),
        ([(1, [0.9]), (2, [0.1]), (3, [0.1])], None),
        ([(1, [0.5, 0.9]), (2, [0.1, 0.1]), (3, [0.1, 0.1])], None),
    ],
)
def test_only_a_curve_that_chance_does_not_explain_counts(results, pair):
    trials = [
        TrialWithCurve(number=number, state="complete", params={"x": x, "y": 0}, curve=curve, value=curve[-1])
        for number, (x, curve) in enumerate(results)
    ]
    warning = describe_same_curves(sweep(), trials)
    assert warning is None if pair is None else warning.startswith(f"Trials {pair} differ in x, but")
