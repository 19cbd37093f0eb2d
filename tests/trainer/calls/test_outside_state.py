"""Runs loops that share state with their module, or reach into its graph, and compares with the plain loops."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from isobatch import DoesNotFitError, InexactSplitError
from support.loops import Loop, distance, train, train_plainly

ROWS = 12
CUT = {"max_micro_batch": 5}
SHARED = {}


class Net(nn.Module):
    dropout = 0.0

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(8, 4))

    def forward(self, x):
        return self.inner(x)


def squares(model, x):
    return model(x).square().mean()


def loop_of(net, loss=squares):
    class Regression(Loop):
        def make_models(self):
            return [net().double()]

        def step(self):
            self.optimizers[0].zero_grad()
            loss(self.models[0], torch.randn(ROWS, 4).double()).backward()
            self.optimizers[0].step()

    return Regression()


def collects_losses():
    losses = []

    class Collects(Net):
        def forward(self, x):
            features = self.inner(x)
            losses.append(features.abs().mean())
            return 2 * features

    def loss(model, x):
        losses.clear()
        return squares(model, x) + sum(losses)

    return Collects, loss


def sets_a_global():
    globals().pop("FEATURES", None)

    class Sets(Net):
        def forward(self, x):
            global FEATURES
            FEATURES = self.inner(x)
            return 2 * FEATURES

    return Sets, lambda model, x: squares(model, x) + FEATURES.abs().mean()


def reads_a_global_that_changes():
    class Reads(Net):
        def forward(self, x):
            return self.inner(x * SHARED["scale"])

    def loss(model, x):
        SHARED["scale"] = 1.0
        first = squares(model, x)
        SHARED["scale"] = 0.3
        return first + squares(model, x)

    return Reads, loss


class Settings:
    scale = 1.0


def at_two_scales(settings, *arguments):
    def loss(model, x):
        settings.scale = 1.0
        first = model(x, *arguments).square().mean()
        settings.scale = 0.3
        return first + model(x, *arguments).square().mean()

    return loss


def reads_another_class_that_changes():
    class Reads(Net):
        def forward(self, x):
            return self.inner(x * Settings.scale)

    return Reads, at_two_scales(Settings)


def reads_an_argument_that_changes():
    class Reads(Net):
        def forward(self, x, settings):
            return self.inner(x * settings.scale)

    settings = SimpleNamespace()
    return Reads, at_two_scales(settings, settings)


def has_a_hook_that_reads_what_changes():
    settings = SimpleNamespace()

    def hooked():
        net = Net()
        net.inner[1].register_forward_hook(lambda layer, inputs, output: output * settings.scale)
        return net

    return hooked, at_two_scales(settings)


def has_a_later_hook_that_sets_a_variable():
    features = None

    def keep(layer, inputs, output):
        nonlocal features
        features = output

    def loss(model, x):
        first = squares(model, x)
        with model.inner[1].register_forward_hook(keep):
            return first + squares(model, x) + features.abs().mean()

    return Net, loss


def chooses_a_kernel():
    class Attends(Net):
        def forward(self, x):
            heads = self.inner(x).view(-1, 1, 2, 2)
            return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    return Attends, sdpa_kernel(SDPBackend.MATH)(squares)


def draws_from_enclosed_generators():
    of_torch, of_numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)

    class Noisy(Net):
        def forward(self, x):
            return self.inner(x + torch.randn(x.shape, generator=of_torch)) * of_numpy.random()

    return Noisy, squares


def has_a_backward_hook():
    def loss(model, x):
        gradients = []
        with model.inner[1].register_full_backward_hook(lambda layer, inputs, outputs: gradients.extend(outputs)):
            squares(model, x).backward()
        return squares(model, x) * gradients[-1].abs().sum()

    return Net, loss


def has_a_hook_on_all_modules():
    def loss(model, x):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: seen.append(output)):
            return squares(model, x) + seen[1].square().mean()

    return Net, loss


def keeps_a_gradient():
    class Keeps(Net):
        def forward(self, x):
            features = self.inner(x)
            features.register_hook(lambda gradient: setattr(self, "gradient", gradient))
            return 2 * features

    def loss(model, x):
        squares(model, x).backward()
        return squares(model, x) * model.gradient.abs().sum()

    return Keeps, loss


def hooks_an_output():
    class WithFeatures(Net):
        def forward(self, x):
            features = self.inner(x)
            return features.tanh(), features

    def loss(model, x):
        scores, features = model(x)
        features.register_hook(torch.neg)
        return scores.square().mean() + features.mean()

    return WithFeatures, loss


def shrinking_from(first_call):
    class Shrinks(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls >= first_call:
                self.inner[0].weight.data.mul_(0.9)
            return self.inner(x)

    return Shrinks


def writes_weights_after_the_first_call():
    return shrinking_from(2), squares


@pytest.mark.parametrize(
    "habit",
    [
        collects_losses,
        sets_a_global,
        reads_a_global_that_changes,
        reads_another_class_that_changes,
        reads_an_argument_that_changes,
        has_a_hook_that_reads_what_changes,
        has_a_later_hook_that_sets_a_variable,
        chooses_a_kernel,
        draws_from_enclosed_generators,
        has_a_backward_hook,
        has_a_hook_on_all_modules,
        keeps_a_gradient,
        hooks_an_output,
        writes_weights_after_the_first_call,
    ],
)
def test_the_update_is_the_plain_loops(habit):
    expected = train_plainly(loop_of(*habit()), 3).update()

    loop = loop_of(*habit())
    train(loop, 3, **CUT)

    assert distance(loop.update(), expected) < 1e-9
    assert distance(train_plainly(loop_of(Net), 3).update(), expected) > 1e-3


class Drops(Net):
    dropout = 0.5


def with_one_seed(model, x):
    torch.manual_seed(1)
    first = squares(model, x)
    torch.manual_seed(1)
    return first + squares(model, x[:10])


def lazy():
    class Lazy(nn.Sequential):
        def double(self):
            self.append(Net().double())
            return self

        def state_dict(self, *args, **kwargs):
            return self[1].state_dict(*args, **kwargs)

    return Lazy(nn.LazyLinear(4, dtype=torch.float64))


@pytest.mark.parametrize("habit", [(Drops, with_one_seed), (lazy,)], ids=["one seed for two calls", "lazy layers"])
def test_draws_do_not_depend_on_the_cut(habit):
    whole = loop_of(*habit)
    train(whole)
    cut = loop_of(*habit)

    assert train(cut, **CUT).plan.mode == "layers"
    assert distance(cut.update(), whole.update()) < 1e-9


def test_a_draw_that_names_the_host_generator_is_new_in_each_call():
    class Noisy(Net):
        def forward(self, x):
            return self.inner(x + torch.randn(x.shape, generator=torch.default_generator))

    def loss(model, x):
        first, second = model(x), model(x)
        assert not torch.equal(first, second)
        return first.mean()

    train(loop_of(Noisy, loss), 1)


def test_weights_that_change_through_data_before_the_backward_pass_are_refused():
    def loss(model, x):
        result = squares(model, x)
        model.inner[3].weight.data.clamp_(-0.1, 0.1)
        return result

    with pytest.raises(InexactSplitError, match=r"inner\.3\.weight has been changed.*split='offload'"):
        train(loop_of(Net, loss), **CUT)
    offloaded = loop_of(Net, loss)
    train(offloaded, split="offload")

    assert distance(offloaded.update(), train_plainly(loop_of(Net, loss)).update()) < 1e-9


def test_weights_that_alone_exceed_the_limit_are_refused():
    with pytest.raises(DoesNotFitError, match="more memory"):
        train(loop_of(Net), memory_limit=100)
