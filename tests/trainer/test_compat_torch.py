"""Checks each private name of torch that isobatch uses, so that a failure says which one broke."""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from isobatch import _compat
from isobatch.patching import replaced


def test_torch_dispatch_mode():
    seen = []

    class Recording(_compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Recording():
        torch.ones(3)
    assert seen[0] is torch.ops.aten.ones.default


def test_buffer_dict():
    layer = nn.BatchNorm1d(2)
    _compat.buffer_dict(layer)["running_mean"] = torch.ones(2)
    assert layer.running_mean.tolist() == [1, 1]


def test_submodule_dict():
    layer = nn.Identity()
    assert _compat.submodule_dict(nn.Sequential(layer)) == {"0": layer}


def test_hook_dicts():
    layer = nn.Identity()
    layer.register_forward_pre_hook(print), layer.register_forward_hook(print)
    layer.register_full_backward_pre_hook(print), layer.register_full_backward_hook(print)
    assert [list(hooks.values()) for hooks in _compat.hook_dicts(layer)] == [[print]] * 4


def test_global_hook_dicts():
    with nn.modules.module.register_module_forward_hook(print):
        assert [list(hooks.values()) for hooks in _compat.global_hook_dicts()] == [[], [print], [], []]


def test_gradient_hooks():
    weight = torch.ones(1, requires_grad=True)
    assert _compat.gradient_hooks(weight) is None
    weight.register_hook(lambda gradient: 2 * gradient)
    _compat.gradient_hooks(weight).clear()
    weight.sum().backward()
    assert weight.grad == 1


def test_storage_users():
    tensor = torch.ones(4)
    storage, alias = tensor.untyped_storage(), tensor.detach()
    assert _compat.storage_users(storage) == 2
    del tensor, alias
    assert _compat.storage_users(storage) == 0


def test_has_storage():
    seen = []
    torch.func.vmap(lambda row: seen.append(_compat.has_storage(row)) or row)(torch.ones(2, 2))
    assert (seen, _compat.has_storage(torch.ones(2))) == ([False], True)


def test_argument_named():
    sort = torch.ops.aten.sort.default
    assert [_compat.argument_named(sort, "dim", args, {}) for args in ((None,), (None, 0))] == [-1, 0]
    assert _compat.argument_named(sort, "dims", (None,), {}) is None


def test_without_torch_functions():
    with torch.device("meta"), _compat.without_torch_functions():
        assert torch.ones(1).is_cpu


def test_process_group_of_one():
    gathered = torch.zeros(2)
    _compat.process_group_of_one().allgather([[gathered]], [torch.ones(2)]).wait()
    assert gathered.tolist() == [1, 1]


def test_intercept_process_groups():
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 1, 3)
    with _compat.intercept_process_groups(lambda method, group, *args, **kwargs: "intercepted"):
        assert {group.size(), group.rank(), group.allgather(), group.allreduce(), group.barrier()} == {"intercepted"}
    assert (group.rank(), group.size()) == (1, 3)


def test_own_parameters():
    layer = nn.Linear(2, 2, bias=False)
    (found,) = _compat.own_parameters([nn.Sequential(layer), layer])
    assert found is layer.weight


def test_is_batch_norm():
    layers = (nn.BatchNorm1d(2), nn.SyncBatchNorm(2), nn.InstanceNorm1d(2))
    assert [_compat.is_batch_norm(layer) for layer in layers] == [True, True, False]


def test_tensor_version():
    tensor = torch.zeros(1)
    before = _compat.tensor_version(tensor)
    assert _compat.tensor_version(tensor.add_(1)) > before
    with torch.inference_mode():
        assert _compat.tensor_version(torch.zeros(1)) == 0


def test_sparse_values():
    uncoalesced = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    assert _compat.sparse_values(uncoalesced).tolist() == [1, 2]


def test_tensor_norms():
    assert [float(norm) for norm in _compat.tensor_norms([torch.tensor([3.0, 4.0]), torch.ones(1)])] == [5, 1]


def test_set_loss_scale():
    scaler, parameter = torch.amp.GradScaler("cpu", growth_interval=2), nn.Parameter(torch.ones(()))

    def update():
        scaler.scale(parameter * 1).backward()
        scaler.step(torch.optim.SGD([parameter]))
        scaler.update()
        return scaler.get_scale()

    update()
    _compat.set_loss_scale(scaler, 8.0)
    assert [update(), update()] == [8, 16]


def test_copy_optimizer_without_hooks():
    optimizer, hook_calls = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.5), []
    optimizer.register_step_pre_hook(lambda *args: hook_calls.append(args))
    parameter = nn.Parameter(torch.ones(1))
    parameter.grad = torch.ones(1)
    duplicate = _compat.copy_optimizer_without_hooks(optimizer)
    duplicate.param_groups = [{**optimizer.param_groups[0], "params": [parameter]}]
    duplicate.step()
    assert (parameter.item(), hook_calls) == (0.5, [])


def test_schedule_functions():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
    assert _compat.schedule_functions(torch.optim.lr_scheduler.StepLR(optimizer, 1)) == []
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    _compat.schedule_functions(scheduler)[0] = lambda step: 0.25
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25]
    assert len(scheduler.state_dict()["lr_lambdas"]) == 1


def test_pin_batch():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert _compat.pin_batch({"x": [Pinnable()]}) == {"x": ["pinned"]}


def test_new_shared_storage():
    storage = _compat.new_shared_storage(12)
    assert (storage.nbytes(), storage.is_shared()) == (12, True)


def test_softmax_backward():
    x, gradient = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    output = x.softmax(-1)
    output.backward(gradient)
    torch.testing.assert_close(_compat.softmax_backward(gradient, output.detach()), x.grad)


def test_threshold_backward():
    assert _compat.threshold_backward(torch.ones(3), torch.tensor([1.0, 2.0, 3.0]), 2.0).tolist() == [0, 0, 1]


def test_gelu_backward():
    x, gradient = torch.randn(5, requires_grad=True), torch.randn(5)
    functional.gelu(x).backward(gradient)
    assert _compat.gelu_backward_(gradient, x.detach()) is gradient
    torch.testing.assert_close(gradient, x.grad)


def test_parameter_dict():
    layer = nn.Linear(2, 2)
    assert _compat.parameter_dict(layer)["weight"] is layer.weight


def test_has_backward_hooks():
    model = nn.Sequential(nn.Linear(1, 1))
    assert not _compat.has_backward_hooks(model)
    for register in (model[0].register_full_backward_hook, model.register_full_backward_pre_hook):
        with register(print):
            assert _compat.has_backward_hooks(model)


def test_forward_hooks():
    layer = nn.Identity()
    layer.register_forward_hook(print)
    layer.register_forward_pre_hook(repr)
    assert _compat.forward_hooks(layer) == [repr, print]


def test_intercept_calls():
    layer, seen = nn.Identity(), []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with _compat.intercept_calls([layer], lambda _, call, x: call(x + 1)):
        assert layer(1) == 2
    assert (layer(1), seen) == (1, [2, 1])


def test_calling_layer_and_caller_frame():
    class Asking(nn.Module):
        def forward(self):
            return _compat.calling_layer({id(self): "inner"}), _compat.caller_frame(0).f_code.co_name

    assert (Asking()(), _compat.calling_layer({})) == (("inner", "forward"), "")


def test_is_in_backward():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(_compat.is_in_backward()))
    (2 * x).backward()
    assert (seen, _compat.is_in_backward()) == ([True], False)


def test_is_inside_checkpoint():
    inside = torch.utils.checkpoint.checkpoint(
        lambda _: _compat.is_inside_checkpoint(), torch.ones(1), use_reentrant=False
    )
    assert (inside, _compat.is_inside_checkpoint()) == (True, False)


def test_function_modes():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert _compat.top_function_mode() is mode
        with _compat.without_top_function_mode():
            assert _compat.top_function_mode() is None


def test_random_operators_can_be_intercepted():
    """This needs a process of its own, since kernels can be registered only once."""
    code = """
import torch
from isobatch import _compat
assert torch.ops.aten.bernoulli_.float in _compat.random_operators()
_compat.register_random_operators([torch.ops.aten.uniform_.default], lambda operator, args, kwargs: args[0].fill_(7))
with _compat.intercepting_random_operators():
    assert torch.rand(2).add(1).tolist() == [8, 8]
    with _compat.reaching_random_kernels():
        assert torch.rand(()) == 7
    x = torch.ones(2, 3, dtype=torch.bfloat16)
    # Other operators keep the CPU's own kernels. The generic one would give this mean in bf16.
    assert torch.native_layer_norm(x, [3], torch.ones(3), None, 1e-5)[1].dtype == torch.float32
assert torch.rand(()) < 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_replacing_functional():
    with _compat.replacing_functional("batch_norm", lambda *arguments: "replaced"):
        assert nn.BatchNorm1d(2)(torch.ones(3, 2)) == "replaced"
    assert nn.BatchNorm1d(2)(torch.ones(3, 2)).shape == (3, 2)


def test_compiling_without_fused_draws():
    from torch._inductor import config

    with _compat.compiling_without_fused_draws():
        assert config.fallback_random
    assert not config.fallback_random


def test_count_hooks_and_restore_pruning_hooks():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.register_hook(print)
    assert _compat.count_hooks(layer) == 1
    layer.weight_orig = layer.weight
    del layer.weight
    layer.register_buffer("weight_mask", torch.zeros(1, 1))
    _compat.restore_pruning_hooks(layer)
    _compat.restore_pruning_hooks(layer)
    assert layer(torch.ones(1)) == 0 and _compat.count_hooks(layer) == 2


def test_compiling_dispatch_mode():
    class Passing(_compat.CompilingDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, inputs: graphs.append(graph) or graph)
    with Passing():
        assert [double(torch.ones(())) for _ in range(3)] == [2] * 3
    assert double(torch.ones(())) == 2 and len(graphs) == 1


def test_calling_layer_outside_compiled_code():
    class Asking(nn.Module):
        def forward(self, x):
            return _compat.calling_layer(names), _compat.calling_layer_outside_compiled_code(names)

    compiled = torch.compile(nn.Sequential(asking := Asking()))
    names = {id(asking): "inner", id(compiled): "outer"}
    with torch.compiler.set_stance("force_eager"):
        assert (compiled(0), asking(0)) == (("inner", "outer"), ("inner", "inner"))


def test_a_selective_checkpoint_runs_inside_our_saved_tensors_hooks():
    packed = []
    keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    x = torch.ones(2, 2, requires_grad=True)
    with _compat.saved_tensors_hooks(lambda tensor: packed.append(tensor) or tensor.detach(), lambda tensor: tensor):
        loss = checkpoint(lambda y: y @ y, x, use_reentrant=False, context_fn=keep_products).square().sum()
    loss.backward()
    assert packed and x.grad.tolist() == [[16, 16], [16, 16]]


def test_pathlib_opens_files_through_one_of_the_holders_of_open(tmp_path):
    with ExitStack() as stack:
        for holder in _compat.holders_of_open():
            stack.enter_context(replaced(holder, "open", lambda *arguments: "replaced"))
        opened = (tmp_path / "file").open("w")
    assert opened == "replaced"


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return torch.ones(())


def test_wrapper_tensors():
    wrapper = _compat.wrapper_tensor(Wrapper, (2, 3), (1, 2), 4, torch.float32, torch.device("cpu"))
    assert (wrapper.shape, wrapper.stride(), wrapper.storage_offset()) == ((2, 3), (1, 2), 4)
    _compat.refuse_memory_access(wrapper, "no memory")
    with pytest.raises(RuntimeError, match="no memory"):
        wrapper.data_ptr()
    _compat.point_wrapper_at(wrapper, torch.arange(5.0))
    assert wrapper.sum() == 1
    with _compat.without_dispatch_modes():
        assert wrapper.sum() == 10


def test_never_compiled():
    is_compiling = _compat.never_compiled(lambda: torch.compiler.is_compiling())
    compiled = torch.compile(lambda x: (x + torch.compiler.is_compiling(), is_compiling()), backend="eager")
    assert compiled(torch.zeros(())) == (1, False)


def test_changes_arguments():
    operators = _compat.aten_operators("add.Tensor add_.Tensor gone add.gone")
    assert {operator: _compat.changes_arguments(operator) for operator in operators} == {
        torch.ops.aten.add.Tensor: False,
        torch.ops.aten.add_.Tensor: True,
    }


def test_call_with_hooks(monkeypatch):
    layer, seen = nn.Identity(), []
    layer.register_forward_hook(lambda *_: seen.append("hook"))
    monkeypatch.setattr(nn.Module, "__call__", None)
    with _compat.intercept_calls([layer], lambda layer, call, x: call(x + 1)):
        assert _compat.call_with_hooks(layer, 1) == 2
    assert seen == ["hook"]


def test_following_replaced_weights():
    rnn, x = nn.GRU(2, 2, bias=False), torch.ones(1, 2)
    original = rnn.weight_ih_l0
    _compat.parameter_dict(rnn)["weight_ih_l0"] = nn.Parameter(torch.zeros(6, 2))
    with _compat.following_replaced_weights(rnn):
        before = dict(vars(rnn))
        assert not rnn(x)[0].any()
        assert all(value is before[name] for name, value in vars(rnn).items())
    _compat.parameter_dict(rnn)["weight_ih_l0"] = original
    assert rnn(x)[0].all()


def test_innermost_pack_hook():
    assert _compat.innermost_pack_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert _compat.innermost_pack_hook() is torch.clone


def test_innermost_checkpoint():
    seen = []

    def block(x):
        seen.append(_compat.innermost_checkpoint())
        return x.sin().sin()

    for _ in range(2):
        checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    with torch.autograd.graph.save_on_cpu():
        block(torch.ones(1))
    assert [each is None for each in seen] == [False, True, False, True, True]
    assert seen[0] is not seen[2]


def test_is_inside_custom_function():
    seen = []

    def block(x):
        seen.append(_compat.is_inside_custom_function())
        return x.sin()

    checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=True)
    for context in (torch.no_grad(), torch.inference_mode()):
        with context:
            block(torch.ones(1))
    assert seen == [True, False, False]


def test_is_inside_transform():
    assert torch.func.vmap(lambda x: x + _compat.is_inside_transform())(torch.zeros(1)) == 1
    assert not _compat.is_inside_transform()


def test_intercept_backward():
    x, seen, grad = torch.ones(1, requires_grad=True), [], torch.autograd.grad
    with _compat.intercept_backward(lambda run, *args, **kwargs: seen.append(run(*args, **kwargs)) or seen[-1]):
        (2 * x).backward()
        grad(3 * x, x)
    assert (x.grad, len(seen), seen[1][0]) == (2, 2, 3)


def test_top_dispatch_mode():
    assert _compat.top_dispatch_mode() is None
    with _compat.TorchDispatchMode() as mode:
        assert _compat.top_dispatch_mode() is mode


def test_run_early_in_backward():
    x, order = torch.ones(1, requires_grad=True), []
    older, newer = x.sin(), x.cos()
    older.register_hook(lambda _: order.append("older"))
    newer.register_hook(lambda _: order.append("newer"))
    (older + newer).backward(retain_graph=True)
    _compat.run_early_in_backward([older])
    (older + newer).backward()
    assert order == ["newer", "older", "older", "newer"]
