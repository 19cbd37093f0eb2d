"""Tests which iteration a script's save is taken to belong to."""

from types import SimpleNamespace

import pytest

from isosweep.trial.program import stopping


@pytest.mark.parametrize("verdict_seconds", [0, 8])
@pytest.mark.parametrize(("saved_at", "is_current"), [(100.1, False), (100.9, True)], ids=["log first", "save first"])
def test_the_wait_for_the_controller_does_not_move_a_save_to_another_iteration(
    monkeypatch, saved_at, is_current, verdict_seconds
):
    now = 100
    monkeypatch.setattr(stopping, "time", SimpleNamespace(time=lambda: now))
    timing = stopping.SaveTiming()
    now = 101
    timing.start_log()
    now += verdict_seconds
    assert (timing.belongs_to_current(saved_at), timing.belongs_to_previous(saved_at)) == (is_current, not is_current)


@pytest.mark.parametrize(("saved_at", "follows_log"), [(101.046, True), (100.999, False)])
def test_a_save_just_after_a_log_counts_although_the_file_systems_clock_lags(monkeypatch, saved_at, follows_log):
    now = 100
    monkeypatch.setattr(stopping, "time", SimpleNamespace(time=lambda: now))
    timing = stopping.SaveTiming()
    now = 101
    timing.start_log()
    now = 101.05
    timing.record_iteration()
    now = 103
    assert timing.has_settled_after_latest(saved_at) == follows_log
    timing.start_log()
    assert timing.belongs_to_previous(saved_at) == follows_log
