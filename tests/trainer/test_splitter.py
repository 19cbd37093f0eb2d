"""Tests the core without Lightning: a plain module through `Splitter`, against the whole batch in plain torch."""

import ast
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from isobatch.splitter import Runtime, SplitOptions, Splitter
from support.paths import REPOSITORY
from support.training import Classifier, fitted, gap, ours, table

WITHOUT_FRAMEWORKS = """
import copy, json, multiprocessing, sys

sys.modules.update(lightning=None, pytorch_lightning=None, torchmetrics=None)  # Importing these now fails.

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import isobatch.data.loaders
from isobatch.distributed import Ranks
from isobatch.splitter import Runtime, SplitOptions, Splitter

MIDDLES = {"dropout": lambda: nn.Dropout(0.4), "BatchNorm": lambda: nn.BatchNorm1d(16)}


class FixedMask(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return x * self.mask / 0.6


def backward(net, batch, ranks=Ranks(), **options):
    net = copy.deepcopy(net)
    rows, middles = [], []
    net[0].forward = lambda x, forward=net[0].forward: rows.append(len(x)) or forward(x)
    if not options:
        net[1].register_forward_hook(lambda layer, inputs, output: middles.append(output))
    torch.manual_seed(1)
    splitter = Splitter(net, Runtime(ranks=ranks), SplitOptions(**options))
    loss = splitter.backward(lambda part: cross_entropy(net(part[0]), part[1]), batch)
    return net, loss, max(rows), middles


def compare(kind, **options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 16), MIDDLES[kind](), nn.Tanh(), nn.Linear(16, 3))
    batch = torch.randn(18, 6), torch.randint(3, (18,))
    reference = copy.deepcopy(net)
    if kind == "dropout":  # Plain torch is given the mask that the uncut batch draws.
        (dropped,) = backward(net, batch)[-1]
        assert 0.25 < (dropped == 0).float().mean() < 0.55
        reference[1] = FixedMask(dropped != 0)
    expected_loss = cross_entropy(reference(batch[0]), batch[1])
    expected_loss.backward()

    net, loss, rows, _ = backward(net, batch, max_micro_batch=5, **options)
    found, expected = (
        [each_loss, *(parameter.grad for parameter in module.parameters()), *module.buffers()]
        for each_loss, module in ((loss, net), (expected_loss.detach(), reference))
    )
    return {"rows": rows, "error": max(float((a - b).abs().max()) for a, b in zip(found, expected, strict=True))}


def compare_on_two_ranks(rank):
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    return {f"{kind} on two ranks": compare(kind, ranks=Ranks(rank, 2)) for kind in MIDDLES}


with multiprocessing.get_context("fork").Pool(2) as pool:
    _, results = pool.map(compare_on_two_ranks, range(2), chunksize=1)
results |= {kind: compare(kind) for kind in MIDDLES}
results["dropout, control"] = compare("dropout", randomness="native")
results["BatchNorm, control"] = compare("BatchNorm", split="step")
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS, str(tmp_path_factory.mktemp("ranks"))]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])  # In torch 2.8, gloo prints there too.


@pytest.mark.xdist_group("no framework")
@pytest.mark.parametrize("kind", ["dropout", "BatchNorm", "dropout on two ranks", "BatchNorm on two ranks"])
def test_a_plain_module_is_split_exactly_where_lightning_cannot_be_imported(results, kind):
    assert results[kind]["rows"] <= 5 and results[kind]["error"] < 1e-6


@pytest.mark.xdist_group("no framework")
@pytest.mark.parametrize("kind", ["dropout", "BatchNorm"])
def test_control_a_naive_split_gives_another_gradient(results, kind):
    assert results[f"{kind}, control"]["error"] > 1e-3


def loss_of(module):
    return lambda batch: functional.cross_entropy(module.net(batch[0]), batch[1])


def test_a_plain_loop_learns_what_the_trainer_does_with_the_same_draws():
    loader = DataLoader(table(), 40)
    expected = fitted(ours(max_micro_batch=7), lambda: Classifier(middle=nn.Dropout), loader)

    torch.manual_seed(0)
    module = Classifier(middle=nn.Dropout)
    config = module.configure_optimizers()
    optimizer, scheduler = config["optimizer"], config["lr_scheduler"]["scheduler"]
    splitter = Splitter(module, Runtime(optimizers=[optimizer]), SplitOptions(max_micro_batch=7))
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        splitter.backward(loss_of(module), batch)
        optimizer.step()
        scheduler.step()
    assert gap(module, expected) == 0


def test_backward_adds_to_earlier_gradients():
    module = Classifier()
    batches = list(DataLoader(table(), 50))
    expected = torch.autograd.grad(sum(map(loss_of(module), batches)), list(module.parameters()))
    splitter = Splitter(module, options=SplitOptions(max_micro_batch=7))
    for batch in batches:
        splitter.backward(loss_of(module), batch)
    torch.testing.assert_close(tuple(parameter.grad for parameter in module.parameters()), expected)


def test_the_core_names_no_other_library_even_for_its_types():
    """import-linter does not see imports under `TYPE_CHECKING`."""
    package = REPOSITORY / "trainer" / "isobatch"
    found = set()
    for file in package.rglob("*.py"):
        path = file.relative_to(package)
        if path.parts[0] not in ("adapters", "recipes", "trainer.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                    found |= {(name.partition(".")[0], str(path)) for name in names}
    everywhere = {"isobatch", "numpy", "torch", *sys.stdlib_module_names}
    assert {(library, file) for library, file in found if library not in everywhere} == set()
