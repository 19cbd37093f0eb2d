"""How the versions of trials' packages are compared."""

from isosweep.analysis.exports import as_table
from isosweep.analysis.package_versions import describe_package_differences
from isosweep.protocol.packages import describe_difference, merge_attempts
from isosweep.protocol.records import TrialRecord


def trial(number, state="complete", **packages):
    return TrialRecord(number=number, state=state, params={"packages": 1}, packages=packages or None)


def test_builds_of_one_release_for_different_cards_are_no_difference():
    assert describe_package_differences([trial(0, torch="2.8.0+cu126"), trial(1, torch="2.8.0"), trial(2)]) is None
    assert describe_difference({"torch": "2.8.0+cpu", "other": "1"}, {"torch": "2.8.0+cu128"}, "it") is None
    assert describe_difference({"mine": "1.0+g12"}, {"mine": "1.0+g34"}, "it").startswith("mine 1.0+g12, where it has")


def test_a_resumed_trial_is_under_each_of_its_versions_and_a_failed_one_under_none():
    resumed = merge_attempts(merge_attempts({"a": "1", "b": "1"}, {"a": "2", "b": "1"}), {"a": "1", "b": "1"})
    assert resumed == {"a": "1, 2", "b": "1"}
    warning = describe_package_differences([trial(0, a="1"), trial(1, **resumed), trial(2, "failed", b="9")])
    assert "packages: a 1 (trials 0, 1) and 2 (trial 1). If" in warning


def test_each_package_has_a_column_and_a_parameter_keeps_its_own():
    headings, rows = as_table([trial(0, torch="2.8.0"), trial(1)])
    cells = [dict(zip(headings, row, strict=True)) for row in rows]
    assert [(row["packages"], row["packages.torch"]) for row in cells] == [(1, "2.8.0"), (1, None)]
