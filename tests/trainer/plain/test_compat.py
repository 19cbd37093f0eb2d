"""Says which of the adapter's assumptions about torch's private names a new release has broken."""

from unittest import mock

import pytest
import torch

from isobatch.adapters.plain import _compat


def test_backward_and_grad_run_through_one_function():
    x = torch.ones((), requires_grad=True)
    original = _compat.backward_function()
    with mock.patch.object(torch.autograd, _compat.RUN_BACKWARD, wraps=original) as run:
        (2 * x).backward()
        torch.autograd.grad(2 * x, x)
    assert run.call_count == 2


@pytest.mark.slow
def test_a_function_that_is_left_uncompiled_sees_the_callback_and_its_callees_are_compiled():
    def inner(x):
        return x + torch.compiler.is_compiling()

    def outer(x):
        return inner(x), _compat.compile_callback() is not None

    _compat.leave_uncompiled(outer)
    assert outer(torch.zeros(())) == (0, False)
    assert torch.compile(outer, backend="eager")(torch.zeros(())) == (1, True)
