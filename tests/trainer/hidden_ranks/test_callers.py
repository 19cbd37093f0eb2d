"""Checks what a line of a script is told, by what it does with the answer."""

import runpy
import textwrap

import pytest

from isobatch.adapters.lightning.hidden_ranks import callers

HEADER = """
def get_rank():
    return int(rank()) if True else 0

def {hook}():
    world_size, rows, use = 1, [[0], [1]], lambda *args, **kwargs: None
"""


def answers(folder, body, question, hook="on_train_start"):
    """Run the lines as a hook, and return the answer to `question` at each call of `rank` and the like."""
    seen = []

    def world_size():  # This name, in a framework's module, passes its caller's question on.
        seen.append(question())
        return 1

    ask = type(world_size)(world_size.__code__, {"__name__": "lightning.fake"}, closure=world_size.__closure__)
    file = folder / "script.py"
    file.write_text(HEADER.format(hook=hook) + textwrap.indent(body, "    ") + f"\n{hook}()\n")
    runpy.run_path(str(file), dict.fromkeys(("rank", "get_world_size", "all_gather"), ask))
    return seen


@pytest.mark.parametrize(
    ("body", "in_data_hook", "elsewhere"),
    [
        ("if rank() == 0: pass", False, False),
        ("if not rank(): pass", False, False),
        ("is_main = get_rank() in (-1, 0)", False, False),
        ("own = rank()\nif own == 0: pass", False, False),
        ("use(f'log{rank()}.txt')", True, False),
        ("use('log%d.txt' % rank())", True, False),
        ("own = rank()\nif own == 0: rows[own::world_size]", True, False),
        ("rows[rank()::world_size]", True, True),
        ("rows[get_rank()]", True, True),
        ("own, size = rank(), 1\nrows[own::size]", True, True),
        ("use(7 + rank())", True, True),
        ("[i for i in [1] if i % world_size == rank()]", True, True),
        ("use(\n    num_replicas=1,\n    rank=rank(),\n)", True, True),
    ],
)
def test_the_rank_is_zero_only_where_it_picks_a_share(tmp_path, body, in_data_hook, elsewhere):
    for hook, expected in (("setup", in_data_hook), ("on_train_start", elsewhere)):
        (tmp_path / hook).mkdir()
        assert answers(tmp_path / hook, body, callers.wants_rank_zero, hook) == [expected]


@pytest.mark.parametrize(
    ("body", "is_one"),
    [
        ("use(64 // get_world_size())", True),
        ("if get_world_size() > 1: use('barrier')", False),
        ("size = get_world_size()\nif size == 1: return\nuse('barrier')", False),
        ("size = get_world_size()\nif size > 1: use('barrier')\nuse(64 // size)", True),
        ("if get_world_size() > 1: use('barrier', 'all_gather')", True),
        ("if rows: use('barrier', 1 == get_world_size())", True),
    ],
)
def test_the_size_is_real_only_where_it_guards_a_barrier(tmp_path, body, is_one):
    assert answers(tmp_path, body, callers.wants_size_one) == [is_one]


@pytest.mark.parametrize(
    ("body", "has_axis"),
    [
        ("use(all_gather())", False),
        ("x = all_gather()\nuse(lambda: x.flatten(0, 1))", True),
        ("x = all_gather()\nuse(lambda: x.view(-1, *x.shape[2:]))", True),
        ("x = all_gather()\nif world_size > 1: x.flatten(0, 1)", False),
    ],
)
def test_a_gather_adds_an_axis_only_for_code_that_always_removes_it(tmp_path, body, has_axis):
    assert answers(tmp_path, body, callers.wants_rank_axis) == [has_axis]
