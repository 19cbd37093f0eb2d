"""Checks how the flags of `sweep agent --on` are read."""

import pytest

from isosweep.cli.cluster import parse_minutes


@pytest.mark.parametrize(
    ("text", "expected"),
    [("90", 90), ("10:30", 11), ("04:00:00", 240), ("2-12", 3600), ("1-00:30", 1470), ("4h", 240), ("1.5d", 2160)],
)
def test_times_are_ours_or_slurms(text, expected):
    assert parse_minutes(text) == expected
