"""Trains unedited loops in less memory than their batches need, and compares with the same loops run plainly."""

from collections import UserList

import pytest
import torch

from isobatch import DoesNotFitError
from support.loops import BatchNormLoop, PeakMemory, WassersteinLoop, WordLoop, distance, train, train_plainly

LOOPS = [WordLoop, BatchNormLoop, WassersteinLoop]


@pytest.mark.parametrize("make_loop", LOOPS)
def test_the_update_is_the_unsplit_one_in_half_the_memory(make_loop):
    plain = make_loop()
    with PeakMemory(plain.models) as unsplit:
        train_plainly(plain, updates=3)

    fitted = make_loop()
    train(fitted, updates=3, memory_limit=unsplit.peak // 2)

    assert distance(fitted.update(), plain.update()) < 1e-5
    assert distance(train_plainly(make_loop(), updates=2).update(), plain.update()) > 0.1


@pytest.mark.parametrize("make_loop", LOOPS)
def test_another_counter_sees_half_the_memory(make_loop):
    """The first updates are left out, since on a CPU the copies that an audit keeps on the host look like any other."""
    plain = make_loop()
    with PeakMemory(plain.models) as unsplit:
        train_plainly(plain, updates=2)
    fitted = make_loop()
    step, peaks = fitted.step, []

    def measured_step():
        counter.peak = 0
        step()
        peaks.append(counter.peak)

    fitted.step = measured_step
    with PeakMemory(fitted.models) as counter:
        train(fitted, updates=4, memory_limit=int(0.45 * unsplit.peak))

    assert peaks[-1] <= unsplit.peak / 2


@pytest.mark.parametrize("make_loop", LOOPS)
def test_a_batch_that_fits_runs_once_and_gives_the_plain_bits(make_loop):
    calls = {"plain": 0, "fitted": 0}
    updates = {}
    for name, run in (("plain", train_plainly), ("fitted", train)):
        loop = make_loop()
        for model in loop.models:
            model.register_forward_hook(lambda *_, name=name: calls.update({name: calls[name] + 1}))
        run(loop)
        updates[name] = loop.update()

    assert calls["fitted"] == calls["plain"]
    assert torch.equal(updates["fitted"], updates["plain"])


def test_a_gradient_penalty_finishes_one_part_at_a_time():
    plain = WassersteinLoop()
    with PeakMemory(plain.models) as unsplit:
        train_plainly(plain, updates=1)

    fitted = WassersteinLoop()
    train(fitted, updates=1, memory_limit=unsplit.peak // 10)

    assert distance(fitted.update(), plain.update()) < 1e-5


def test_a_time_first_model_keeps_to_max_micro_batch():
    loop = WordLoop()
    rnn = loop.models[0].rnn
    forward, rows = rnn.forward, UserList()  # What is added to a list would be taken back.
    rnn.forward = lambda inputs, hidden: rows.append(inputs.shape[1]) or forward(inputs, hidden)
    step = loop.step
    loop.step = lambda: (rows.clear(), step())

    splitter = train(loop, max_micro_batch=16)

    assert max(rows) == 16
    assert (splitter.plan.notional, splitter.plan.accumulation_steps, splitter.plan.mode) == (64, 4, "layers")
    assert distance(loop.update(), train_plainly(WordLoop()).update()) < 1e-5


class DropoutLoop(WordLoop):
    dropout = 0.3


@pytest.mark.parametrize("options", [{"max_micro_batch": 9}, {"memory_limit": 3 * 2**20}])
def test_dropout_does_not_depend_on_the_cut(options):
    def update(**options):
        loop = DropoutLoop()
        train(loop, **options)
        return loop.update()

    assert distance(update(**options), update()) < 1e-5
    assert distance(update(max_micro_batch=9, randomness="native"), update(randomness="native")) > 1e-2


def test_a_call_that_cannot_fit_is_refused_and_leaves_the_model_as_it_was():
    loop = BatchNormLoop()

    with pytest.raises(DoesNotFitError, match=r"A call of Sequential on 32 rows needs more than 100\.0 KiB"):
        train(loop, memory_limit=100 * 2**10)

    assert not loop.update().any()


def test_a_backward_pass_that_cannot_fit_is_refused_and_torch_still_works():
    with pytest.raises(DoesNotFitError, match="A backward pass needs more than"):
        train(BatchNormLoop(), memory_limit=420 * 2**10)

    assert torch.ones(2**20).sum() == 2**20


def test_the_split_never_forbids_cutting():
    with pytest.raises(DoesNotFitError, match="split='never'"):
        train(WassersteinLoop(), memory_limit=2**20, split="never")
