"""What `sweep best`, `sweep trials` and the report say of results that may not compare."""

import pytest
from sqlalchemy import update

from isosweep.checkpoints import folder_archive
from isosweep.storage.tables import trials
from support.commands import Commands

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def finish(service, values, **keys):
    service.submit(method="grid", run_cap=None, parameters={"x": {"values": [1, 2, 3, 4]}}, **keys)
    for value in values:
        service.complete(service.lease(), value)
    return Commands(service.home.home)


def store(service, column, values):
    """Set a column of the first trials."""
    engine = service.database.engine()
    with engine.begin() as connection:
        for number, value in enumerate(values):
            connection.execute(update(trials).where(trials.c.number == number).values({column: value}))
    engine.dispose()


@pytest.mark.parametrize(("goal", "values"), [("minimize", (2, 1, 3, 4)), ("maximize", (3, 4, 2, 1))])
def test_the_best_three_are_said_to_differ_in_their_code(service, goal, values):
    sweep = finish(service, values, metric={"name": "v", "goal": goal})
    store(service, "code_version", ["aaa", "aaa", None, "bbb"])
    assert "code_versions" not in sweep.json("best") and "versions" not in sweep.text("best") + sweep.report()

    store(service, "code_version", ["aaa", "bbb", "aaa+bbb", "ccc"])
    assert sweep.json("best")["code_versions"] == {"aaa": [0, 2], "bbb": [1, 2]}
    for text in (sweep.text("best"), sweep.report()):
        assert "different versions of the code: aaa (trials 0, 2) and bbb (trials 1, 2)." in text


def test_repeated_leaders_are_compared_with_their_repeats(service):
    sweep = finish(service, (1, 2, 3, 4, 1, 2, 1, 2), repeat={"top": 2, "seeds": 2})
    store(service, "code_version", ["aaa", "aaa", "ccc", "ccc", "aaa", "aaa", "aaa", "bbb"])
    assert sweep.json("best")["code_versions"] == {"aaa": [0, 1, 4, 5, 6], "bbb": [7]}
    assert "bbb (trial 7)" in sweep.text("best") and "bbb (trial 7)" in sweep.report()


@pytest.mark.parametrize(("column", "words"), [("split_invariant", "on the machine"), ("exact_resume", "not exactly")])
def test_an_inexact_value_is_marked(service, column, words):
    sweep = finish(service, (1, 2, 3, 4))
    store(service, column, [True, None])
    assert words not in sweep.text("best") + sweep.text("trials") + sweep.report()

    store(service, column, [False, True, False])
    assert words in sweep.text("best") and "sweep logs 0" in sweep.text("best")
    assert f"{words}: 0, 2." in sweep.text("trials")
    assert sweep.report().count(words) == 3  # Under the headline, and in two rows of the table.


@pytest.mark.parametrize(("last", "logged"), [(1, "last logged other 3"), (2, "last logged v 2, other 3")])
def test_a_best_value_is_told_apart_from_the_last(service, last, logged):
    sweep = finish(service, (), metric={"name": "v"})
    service.complete(service.lease(), 1, metrics={"v": last, "other": 3})
    text = sweep.text("best")
    assert logged in text and ("That is its best v, not its last." in text) == (last != 1)


def test_a_folder_that_is_named_like_a_checkpoint_is_said_to_need_unzipping(service, tmp_path):
    sweep, held = finish(service, ()), service.lease()
    folder_archive.write(tmp_path / "folder.zip", tmp_path, {}, {})
    service.upload(held, 1, (tmp_path / "folder.zip").read_bytes(), resumable=False, is_result=True)
    service.complete(held)
    assert "unpack it first" in sweep.run("best", "--checkpoint", tmp_path / "best.ckpt").stderr
    assert "unpack it first" not in sweep.run("best", "--checkpoint", tmp_path / "best.zip").stderr
