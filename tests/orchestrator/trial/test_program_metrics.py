"""Which of the numbers that a program logs make its value."""

import math

import pytest

from isosweep.trial.program_metrics import ProgramMetrics
from isosweep.trial.session import TrialSession
from support.trial import PROGRAM, FakeChannel, make_job


def start(folder, summary=None):
    session = TrialSession(make_job(folder, PROGRAM, summary), FakeChannel(), folder)
    return session, ProgramMetrics(session)


@pytest.mark.parametrize(("summary", "result"), [("best", 2), ("last", None)])
def test_only_a_finite_value_of_the_metric_is_an_iteration(tmp_path, summary, result):
    session, metrics = start(tmp_path, summary)
    rows = [{"loss": 2}, {"accuracy": 0.5}, {"loss": math.nan}]
    assert [metrics.add_row(row) for row in rows] == [True, False, False]
    assert (session.iterations, metrics.has_diverged, metrics.result) == (1, True, result)
    assert metrics.finite == {"accuracy": 0.5}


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
        return session, ProgramMetrics(session)

    earlier, metrics = start_replaced()
    metrics.add_row({"loss": 0.1}, source="trainer 0")
    session, metrics = start_replaced()
    session.load_state_dict(earlier.state_dict())
    for loss in (0.5, 0.6):
        metrics.add_row({"loss": loss}, source="trainer 1")
    assert session.value == 0.5 and "several trainers" in next(metrics.warnings(is_final=True))
    metrics.add_row({"loss": 0.7})
    assert session.value == 0.7 and list(metrics.warnings(is_final=True)) == []
