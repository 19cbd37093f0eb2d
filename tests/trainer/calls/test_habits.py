"""Runs loops whose habits could make a cut call silently wrong."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from isobatch import LateAuditError
from isobatch.calls.splitter import CallSplitter, suspended
from isobatch.options import SplitOptions
from support.loops import Loop, distance, train, train_plainly

CUTS = [{"max_micro_batch": 48}, {"memory_limit": 400 * 2**10}]


def block(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 96), nn.Tanh(), nn.Dropout(dropout), nn.Linear(96, 4))


class Net(nn.Module):
    dropout = 0.0

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(block(self.dropout) for _ in range(4))

    def forward(self, x):
        for each in self.blocks:
            x = x + self.run(each, x)
        return x

    def run(self, layer, x):
        return layer(x)


def loop_of(net, loss=lambda model, x: model(x).square().mean()):
    class Regression(Loop):
        def make_models(self):
            return [net().double()]

        def step(self):
            self.optimizers[0].zero_grad()
            loss(self.models[0], torch.randn(128, 4).double()).backward()
            self.optimizers[0].step()

    random.seed(0)
    return Regression()


def fitted_update(*arguments, updates=2, **options):
    loop = loop_of(*arguments)
    train(loop, updates, **options)
    return loop.update()


class MixesRows(Net):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class ReturnsItsLoss(Net):
    def forward(self, x):
        return super().forward(x).square().mean().sqrt()


class CountsItsCalls(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class CountsInItsClass(Net):
    calls = 0

    def __init__(self):
        super().__init__()
        CountsInItsClass.calls = 0

    def forward(self, x):
        CountsInItsClass.calls += 1
        return super().forward(x) / CountsInItsClass.calls


class TossesPythonsCoin(Net):
    def run(self, layer, x):
        return layer(x) * random.random()


class KeepsAnAuxiliaryLoss(Net):
    def run(self, layer, x):
        result = layer(x)
        self.penalty = result.abs().mean()
        return result


class AddsInPlace(Net):
    def forward(self, x):
        x = x.clone()
        for each in self.blocks:
            x += each(x.tanh())
        return x


class ChangesItsInput(Net):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class Normalises(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        nn.utils.spectral_norm(self.blocks[0][0])

    def forward(self, x):
        return super().forward(self.norm(x))


class _ScaleByRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


class MixesRowsInBackward(Net):
    def run(self, layer, x):
        return _ScaleByRows.apply(layer(x))


def with_changed_input(model, x):
    features = model.blocks[0](x)
    return model(features).square().mean() + features.mean()


def with_two_calls(model, x):
    return functional.mse_loss(model(x), model(x.flip(0)))


def with_hooked_features(model, x):
    features = []
    with model.blocks[2].register_forward_hook(lambda layer, inputs, output: features.append(output)):
        return model(x).square().mean() + torch.cat(features).std()


def with_reused_input(model, x):
    loss = model(x).square().mean()
    x.zero_()
    return loss


def with_functional_gradient(model, x):
    return torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x[:2]).square().mean()


HABITS = {
    "mixes rows": (MixesRows,),
    "returns its loss": (ReturnsItsLoss,),
    "counts its calls": (CountsItsCalls,),
    "counts in its class": (CountsInItsClass,),
    "tosses Python's coin": (TossesPythonsCoin,),
    "auxiliary loss": (KeepsAnAuxiliaryLoss, lambda model, x: model(x).square().mean() + model.penalty),
    "adds in place": (AddsInPlace,),
    "changes its input": (ChangesItsInput, with_changed_input),
    "statistics and two calls": (Normalises, with_two_calls),
    "mixes rows in backward": (MixesRowsInBackward,),
    "hooked features": (Net, with_hooked_features),
    "reuses its input": (AddsInPlace, with_reused_input),
    "torch.func": (Net, with_functional_gradient),
}


@pytest.mark.parametrize("options", CUTS, ids=["rows", "memory"])
@pytest.mark.parametrize("habit", HABITS)
def test_the_update_is_the_plain_loops(habit, options):
    expected = train_plainly(loop_of(*HABITS[habit])).update()

    assert distance(fitted_update(*HABITS[habit], **options), expected) < 1e-9


class Drops(Net):
    dropout = 0.5


def checkpointing(use_reentrant):
    class Checkpoints(Drops):
        def run(self, layer, x):
            return checkpoint(layer, x, use_reentrant=use_reentrant)

    return Checkpoints


def with_gradient(model, x):
    return model(x.requires_grad_()).square().mean()


@pytest.mark.parametrize("options", [{}, *CUTS], ids=["whole", "rows", "memory"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_modules_own_checkpoints_draw_the_same_again(use_reentrant, options):
    expected = fitted_update(Drops, with_gradient)

    assert distance(fitted_update(checkpointing(use_reentrant), with_gradient, **options), expected) < 1e-9
    assert distance(fitted_update(Net, with_gradient), expected) > 0.01


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_loops_own_checkpoint_draws_the_same_again(use_reentrant):
    def checkpointed(model, x):
        return checkpoint(model, x.requires_grad_(), use_reentrant=use_reentrant).square().mean()

    expected = fitted_update(Drops, with_gradient)

    assert distance(fitted_update(Drops, checkpointed, max_micro_batch=48), expected) < 1e-9


def test_draws_differ_between_calls_and_follow_from_the_host_generator():
    model, x = Drops(), torch.ones(4, 4)

    def two_outputs():
        with CallSplitter(SplitOptions()).intercepting([model]):
            return model(x), model(x)

    state = torch.get_rng_state()
    first, second = two_outputs()
    torch.set_rng_state(state)

    assert not torch.equal(first, second)
    assert torch.equal(two_outputs()[1], second)


def test_a_weights_hooks_are_called_once_for_each_update():
    loop, seen = loop_of(Net), []
    weight = loop.models[0].blocks[0][0].weight
    weight.register_hook(lambda gradient: seen.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda weight: seen.append("accumulated"))

    assert train(loop, max_micro_batch=48).plan.mode == "layers"
    assert seen == ["gradient", "accumulated"] * 2


def test_weights_that_move_before_the_backward_pass_are_refused():
    def loss(model, x):
        result = model(x).square().mean()
        with torch.no_grad():
            model.blocks[0][0].bias.add_(1)
        return result

    with pytest.raises(RuntimeError, match="Change the weights only after the backward pass"):
        fitted_update(Net, loss, max_micro_batch=48)


class _MixLater(torch.autograd.Function):
    is_on = False

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0) if _MixLater.is_on else gradient


def test_an_audit_that_fails_late_names_the_update_to_go_back_to(monkeypatch):
    class Late(Net):
        def forward(self, x):
            return _MixLater.apply(super().forward(x))

    def run(**options):
        updates = iter(range(99))

        def loss(model, x):
            monkeypatch.setattr(_MixLater, "is_on", next(updates) >= 5)
            return model(x).square().mean() / 100

        loop = loop_of(Late, loss)
        train(loop, 13, **options) if options else train_plainly(loop, 13)
        return loop.update()

    with pytest.raises(LateAuditError, match="split='offload'") as caught:
        run(max_micro_batch=64)

    assert caught.value.audited_updates == 2
    assert distance(run(max_micro_batch=64, failed_modes=caught.value.failed_modes), run()) < 1e-9


def test_batch_norm_groups_are_those_of_separate_calls():
    class Grouped(Net):
        def __init__(self):
            super().__init__()
            self.blocks[1].append(nn.BatchNorm1d(4, track_running_stats=False))

    def by_groups(model, x):
        return torch.cat([model(group) for group in x.split(32)]).square().mean()

    expected = train_plainly(loop_of(Grouped, by_groups)).update()

    assert distance(fitted_update(Grouped, batch_norm_group=32, max_micro_batch=64), expected) < 1e-9
    assert distance(fitted_update(Grouped, max_micro_batch=64), expected) > 1e-3


def test_autocast_inside_the_module_is_not_taken_for_a_difference():
    class Mixed(Net):
        def double(self):
            return self

        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x.float())

    loop = loop_of(Mixed)

    assert train(loop, max_micro_batch=48).plan.mode == "layers"
    assert distance(loop.update(), train_plainly(loop_of(Mixed)).update()) < 0.05


def test_evaluation_is_cut_to_fit():
    model, x = Net().eval(), torch.randn(8192, 4)
    with torch.no_grad():
        expected = model(x)
        with CallSplitter(SplitOptions(memory_limit=2 * 2**20)).intercepting([model]):
            torch.testing.assert_close(model(x), expected)


def test_data_that_the_loop_loads_after_a_call_is_not_counted():
    model = Net()
    with CallSplitter(SplitOptions(memory_limit=2**20)).intercepting([model]):
        model(torch.ones(1, 4))

        assert torch.ones(2**20).sum() == 2**20


def test_nothing_acts_while_it_is_suspended():
    model, x = Drops(), torch.ones(4, 4)
    torch.manual_seed(0)
    expected = model(x)
    torch.manual_seed(0)

    with CallSplitter(SplitOptions(max_micro_batch=1)).intercepting([model]), suspended():
        assert torch.equal(model(x), expected)


@pytest.mark.parametrize("options", CUTS, ids=["rows", "memory"])
def test_a_finished_run_keeps_neither_its_model_nor_its_inputs(options):
    inputs = []

    def loss(model, x):
        inputs.append(weakref.ref(x))
        return model(x).square().mean()

    loop = loop_of(Drops, loss)
    splitter = train(loop, **options)
    model = weakref.ref(loop.models[0])
    del loop
    gc.collect()

    assert splitter.updates == 2
    assert [each() for each in (model, *inputs)] == [None] * 3


def test_an_audits_copies_of_the_weights_do_not_wait_for_the_garbage_collector():
    loop = loop_of(Net)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        splitter = train(loop, 1, max_micro_batch=48)
        gc.collect()
        weights = [each for each in gc.garbage if type(each) is nn.Parameter]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert splitter.audited_updates == 1 and not weights
