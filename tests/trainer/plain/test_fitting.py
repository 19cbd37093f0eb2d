"""Tests that a model which is fitted to memory is cut, and can still be used in every way that it could before."""

import copy
import io
import pickle
import subprocess
import sys
from collections import UserList

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.data import DataLoader

import isobatch
from isobatch import fit_to_memory
from isobatch.adapters.plain.loop import LOOP
from support.plain_loops import BATCH, ROWS_SEEN, Net, loader, sgd, train, was_cut
from support.training import Classifier, fitted, gap, ours, plain, table


def cut(model, **options):
    return fit_to_memory(model, max_micro_batch=5, **options)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "make",
    [
        cut,
        lambda model: cut(cut(model)),
        lambda model: copy.deepcopy(cut(model)),
        lambda model: saved_and_loaded(cut(model)),
        lambda model: cut(model).to(torch.float64).to("cpu", torch.float32),
        lambda model: nn.DataParallel(cut(model)),
        lambda model: cut(nn.DataParallel(model)),
    ],
)
def test_a_fitted_model_and_its_copies_are_cut_and_learn_what_plain_torch_does(make):
    expected = train(Net())
    assert not was_cut()
    assert gap(train(make(Net())), expected) < 1e-6 and was_cut()


def test_control_smaller_batches_give_other_weights():
    assert gap(train(Net(), batches=loader(5)), train(Net())) > 1e-2


def test_the_model_is_returned_with_its_keys_and_its_pickle_needs_no_isobatch():
    model = nn.Sequential(nn.Linear(6, 3))
    keys = list(model.state_dict())
    assert cut(model) is model
    train(model)
    assert list(model.state_dict()) == keys
    assert b"isobatch." not in pickle.dumps(model)


def test_a_part_that_a_method_calls_is_cut_and_another_model_is_not():
    model, reference = cut(Net()), Net()
    weights = train(model, model.classify)
    assert was_cut()
    assert gap(weights, train(reference, reference.classify)) < 1e-6 and not was_cut()


@pytest.mark.parametrize(("randomness", "agrees"), [("keyed", True), ("native", False)])
def test_keyed_dropout_is_the_same_at_any_cut(randomness, agrees):
    whole = train(fit_to_memory(Net(0.3), randomness=randomness))
    assert (gap(train(cut(Net(0.3), randomness=randomness)), whole) < 1e-6) is agrees
    assert gap(whole, train(Net())) > 1e-2


def test_two_models_keep_their_own_settings_and_share_the_count_of_updates():
    def train_pair(fit_first, fit_second):
        generator = fit_first(nn.Sequential(Net(), nn.Linear(3, 6)))
        critic = fit_second(nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1)))
        critic[0].register_forward_hook(lambda layer, inputs, output: critic_rows.append(len(output)))
        optimizers = sgd(generator), sgd(critic)
        for x, _ in loader():
            fake = generator(x)
            score = critic(fake).mean()
            (slope,) = grad(score, fake, create_graph=True)  # This name was imported before torch was patched.
            (score + slope.square().sum()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return nn.ModuleList([generator, critic])

    critic_rows = UserList()  # A layer whose hook adds to a list would run whole.
    pair = train_pair(cut, lambda model: fit_to_memory(model, max_micro_batch=8))
    assert (ROWS_SEEN[-1], critic_rows[-1], LOOP.updates) == (4, 8, 8)
    assert gap(pair, train_pair(lambda model: model, lambda model: model)) < 1e-6


def test_an_optimizer_that_wraps_another_makes_one_update():
    class Wrapping(torch.optim.SGD):
        def step(self):
            inner.step()

    model = cut(Net())
    inner = sgd(model)
    model(table(BATCH)[:][0]).sum().backward()
    Wrapping(model.parameters()).step()
    assert LOOP.updates == 1


def test_a_memory_limit_cuts_the_call_and_one_that_is_too_low_is_refused():
    batches = [table(512)[:]] * 3
    expected = train(Net(width=1024), batches=batches)
    assert gap(train(fit_to_memory(Net(width=1024), memory_limit="2MiB"), batches=batches), expected) < 1e-5
    assert was_cut(256)
    with pytest.raises(isobatch.DoesNotFitError):
        train(fit_to_memory(Net(width=1024), memory_limit="20KiB"), batches=[table(2)[:]])


@pytest.mark.slow
@pytest.mark.parametrize("is_fitted_first", [False, True])
def test_a_compiled_model_is_cut_and_stays_one_graph(is_fitted_first):
    def backend(graph, inputs):
        return lambda *tensors: (rows.extend(len(each) for each in tensors if is_batch(each)), graph(*tensors))[1]

    def is_batch(value):
        return isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter) and value.shape[1:] == (6,)

    def compiled(model):
        return torch.compile(model, backend=backend, fullgraph=True)

    rows = []
    torch.compiler.reset()
    model = compiled(cut(Net())) if is_fitted_first else cut(compiled(Net()))
    assert gap(train(model), train(Net())) < 1e-6
    if torch.__version__ < "2.9":
        pytest.xfail("on torch 2.8 a compiled model runs on the whole batch")
    assert 4 in rows[-2:] and BATCH not in rows[-2:]


@pytest.mark.slow
def test_a_compiled_model_in_ddp_is_traced_outside_the_memory_limit():
    batches = [table(256)[:]]
    expected = train(Net(width=1024), batches=batches)
    torch.compiler.reset()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        compiled = torch.compile(Net(width=1024), backend="aot_eager")
        model = fit_to_memory(nn.parallel.DistributedDataParallel(compiled), memory_limit="2MiB")
        assert gap(train(model, batches=batches), expected) < 1e-5
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_a_compiled_function_with_a_graph_break_runs_the_model_as_it_is():
    def forward(x):
        hidden = model.encoder(x)
        torch._dynamo.graph_break()
        return model.head(hidden.tanh())

    model = cut(Net())
    assert gap(train(model, torch.compile(forward, backend="eager")), train(Net())) < 1e-6
    assert LOOP.plan is None


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.func.vmap(model)(x[None])[0],
        lambda model, x: torch.func.vjp(model, x)[0],
        lambda model, x: next(iter(DataLoader([x], None, collate_fn=model))),
    ],
)
def test_transforms_and_loaders_call_the_model_as_it_is(use):
    x = table(BATCH)[:][0]
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 3), nn.Tanh()))
    expected = model(x)
    torch.testing.assert_close(use(cut(model), x), expected)
    assert LOOP.plan is None


def test_a_fitted_model_is_traced_as_it_is():
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 3), nn.Tanh()))
    expected = torch.fx.symbolic_trace(model).code
    assert torch.fx.symbolic_trace(cut(model)).code == expected and LOOP.plan is None


def test_a_loaders_worker_is_free_of_the_limit_that_the_loop_is_under():
    def collate(rows):
        torch.ones(2**20).mul(2)
        return torch.utils.data.default_collate(rows)

    model = fit_to_memory(Net(), memory_limit="1MiB")
    model(table(BATCH)[:][0])
    batches = DataLoader(table(64), BATCH, num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    assert gap(train(model, batches=batches), train(Net())) < 1e-6


@pytest.mark.parametrize("make_trainer", [plain, ours])
def test_a_lightning_trainer_gets_the_same_weights_from_a_fitted_module(make_trainer):
    expected = fitted(make_trainer(), lambda: Classifier(middle=nn.Dropout), loader())
    assert gap(fitted(make_trainer(), lambda: cut(Classifier(middle=nn.Dropout)), loader()), expected) == 0
    assert LOOP.plan is None


def test_data_parallel_uses_one_device_however_many_there_are():
    class OnTwoDevices(nn.DataParallel):
        def forward(self, x):
            return torch.cat([self.module(rows) for rows in x.chunk(len(self.device_ids))])

    def make():
        wrapper = OnTwoDevices(Net(middle=lambda: nn.BatchNorm1d(32)))
        wrapper.device_ids = [0, 1]
        return wrapper

    expected = train(make().module)
    assert gap(train(make()), expected) > 1e-3
    assert gap(train(fit_to_memory(make())), expected) < 1e-6


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (print, {}, "takes a torch.nn.Module"),
        (nn.Linear(1, 1), {"max_micro_batch": 0}, "max_micro_batch must be"),
        (nn.Linear(1, 1), {"memory_limit": "plenty"}, "plenty"),
        (nn.Linear(1, 1), {"split": "rows"}, "split must be"),
    ],
)
def test_bad_arguments_are_refused(model, options, message):
    with pytest.raises(isobatch.UsageError, match=message):
        fit_to_memory(model, **options)


@pytest.mark.long
def test_it_needs_no_lightning():
    script = """
import sys
from collections import UserList
sys.modules.update(lightning=None, torchmetrics=None)
import isobatch, torch
model = isobatch.fit_to_memory(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), max_micro_batch=2)
model(torch.ones(8, 2)).sum().backward()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "micro-batch 2 x 4 steps" in done.stderr, done.stderr
