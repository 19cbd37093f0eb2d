"""Which of the numbers that a program logs make its value."""

import math

import pytest

from isosweep.trial.program.metrics import ProgramMetrics
from isosweep.trial.session import TrialSession
from support.trial import PROGRAM, FakeChannel, make_job


def start(folder, summary=None):
    session = TrialSession(make_job(folder, PROGRAM, summary), FakeChannel(), folder)
    return session, ProgramMetrics(session)


@pytest.mark.parametrize("summary", ["best", "last"])
def test_only_a_finite_value_is_an_iteration_and_a_run_that_ends_on_another_has_diverged(tmp_path, summary):
    session, metrics = start(tmp_path, summary)
    rows = [{"loss": 2}, {"accuracy": 0.5}, {"loss": math.nan}]
    assert [metrics.add_row(row) for row in rows] == [True, False, False]
    assert (session.iterations, session.has_diverged, metrics.result) == (1, True, None)
    assert metrics.finite == {"accuracy": 0.5}

    resumed_session, resumed = start(tmp_path, summary)
    resumed_session.load_state_dict(session.state_dict())
    assert resumed.result is None
    resumed.add_row({"loss": 3})
    assert resumed.result == {"best": 2, "last": 3}[summary]


@pytest.mark.parametrize(
    ("logged", "value", "iterations"),
    [
        ([("rehearsal", 0), ("validation", 5), ("validation", 4), ("test", 1), ("validate", 2)], 4, 2),
        ([("untrained validate", 1), ("validation", 5), ("test", math.nan)], 5, 1),
        ([("fast_dev_run", 1), ("training", 2), ("validation", 5), ("training", 1)], 5, 3),
        ([("rehearsal", 0), ("test", 3)], 3, 1),
        ([("untrained test", 3)], 3, 0),
        ([("validate", 3), ("test", 1)], 3, 1),
        ([("validation", 3), (None, 1)], 1, 2),
    ],
)
def test_only_the_stage_that_says_most_about_the_fit_gives_the_value(tmp_path, logged, value, iterations):
    session, metrics = start(tmp_path)
    for stage, loss in logged:
        metrics.add_row({"loss": loss}, stage=stage)
    metrics.close_run({"loss": loss})  # W&B's summary has the last value of any stage.
    assert (metrics.result, session.iterations) == (value, iterations)


def test_the_last_of_several_runs_gives_the_value(tmp_path):
    session, metrics = start(tmp_path)
    for loss in (0.1, 0.7):
        metrics.add_row({"loss": loss})
        metrics.close_run({"loss": loss})
    metrics.close_run({"loss": 0.4})
    assert (session.value, session.iterations) == (0.4, 2)
    (line,) = metrics.warnings(is_final=True)
    assert line.startswith("The program logs 'loss' in several W&B runs, and only the last of them gives")


def test_the_step_that_we_add_to_rows_is_not_one_of_the_programs_metrics(tmp_path):
    _, metrics = start(tmp_path)
    metrics.close_run({"loss": 1, "fold": 2, "sweep/step": 1})
    assert metrics.finite == {"loss": 1, "fold": 2}


def test_what_a_trainer_logged_on_the_programs_behalf_gives_way_to_a_later_source_also_after_a_resume(tmp_path):
    def start_replaced():
        job = make_job(tmp_path, PROGRAM, training={"replace_trainer": True})
        session = TrialSession(job, FakeChannel(), tmp_path)
        metrics = ProgramMetrics(session)
        metrics.add_framework("lightning")
        return session, metrics

    earlier, metrics = start_replaced()
    metrics.add_row({"loss": 0.1}, source="trainer 0")
    session, metrics = start_replaced()
    session.load_state_dict(earlier.state_dict())
    for loss in (0.5, 0.6):
        metrics.add_row({"loss": loss}, source="trainer 1")
    assert session.value == 0.5 and "several trainers" in next(metrics.warnings(is_final=True))
    metrics.add_row({"loss": 0.7})
    assert session.value == 0.7 and list(metrics.warnings(is_final=True)) == []
