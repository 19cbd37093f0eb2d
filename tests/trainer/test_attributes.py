"""What `AttributeTracker` carries from one object to another that was built in the same way."""

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import itertools
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from isobatch.adapters.lightning import checkpoint_io
from isobatch.attributes.encoding import MISSING, Decoder, KnownObjects, name_of
from isobatch.attributes.tracker import AttributeTracker

Phase = enum.Enum("Phase", ["WARM", "MAIN"])
Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass(slots=True)
class Totals:
    count: int = 0


def build():
    holder = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    holder.value, holder.losses = None, {"plain": lambda: 1, "robust": lambda: 2}
    holder.totals, holder.weights = Totals(), np.zeros(3)
    holder.register_buffer("queue", torch.zeros(1), persistent=False)
    tracker = AttributeTracker(holder)
    tracker.track("model", holder)
    return holder, tracker


@pytest.fixture
def carry(tmp_path):
    """Give the function that changes one holder, and returns another that got the changes through a file."""

    def carry(change, before_restoring=lambda holder: None):
        (first, tracker), (second, other_tracker) = build(), build()
        change(first)
        checkpoint_io.write({"isobatch": tracker.changes()}, tmp_path / "saved")
        changes = checkpoint_io.read(tmp_path / "saved")["isobatch"]
        del changes["version"]
        before_restoring(second)
        other_tracker.restore(changes)
        return second, tracker.unsaved

    return carry


@pytest.mark.parametrize(
    "value",
    [
        3,
        {(1, "a"): [2.5, None], "seen": {1, 2}},
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        collections.deque([1, 2], maxlen=2),
        Pair(1, 2),
        Phase.MAIN,
        Totals(4),
        SimpleNamespace(best=np.float32(0.5)),
        Path("relative"),
        datetime.datetime(2020, 1, 2),
        torch.arange(3.0, dtype=torch.bfloat16),
        np.arange(6).reshape(2, 3).T,
        nn.functional.gelu,
        nn.BatchNorm1d(2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_with_its_type(carry, value):
    restored, unsaved = carry(lambda holder: vars(holder).update(value=copy.deepcopy(value)))
    assert (type(restored.value), repr(restored.value), unsaved) == (type(value), repr(value), [])


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_new_generator_goes_on_where_it_was(carry, make):
    generator = make(0)
    generator.random()
    restored, _ = carry(lambda holder: setattr(holder, "value", generator))
    assert restored.value.random() == generator.random() != make(0).random()


def test_changes_in_place_are_found_also_where_torch_does_not_count_them(carry):
    def change(holder):
        holder.queue.data += 1
        holder.weights[1] = 2
        holder.totals.count = 3
        del holder.losses["plain"]

    restored, _ = carry(change)
    assert (restored.queue.item(), restored.weights[1], restored.totals.count) == (1, 2, 3)
    assert list(restored.losses) == ["robust"]


def test_references_lead_to_the_present_runs_objects(carry):
    def change(holder):
        shared = []
        holder.value = [holder.losses["robust"], holder[1], holder[0].weight.data, holder.forward, shared, shared]

    restored, unsaved = carry(change)
    loss, layer, weight, method, one, other = restored.value
    assert loss is restored.losses["robust"] and layer is restored[1] and method == restored.forward
    assert weight.data_ptr() == restored[0].weight.data_ptr() and one is other and unsaved == []


def test_what_a_hook_has_changed_once_more_is_undone_but_this_machines_paths_and_files_stay(carry):
    def hook(machine, holder):
        holder.folder, holder.log = f"/{machine}", sys.stderr
        holder.totals.count += machine == "second"

    restored, unsaved = carry(functools.partial(hook, "first"), functools.partial(hook, "second"))
    assert (restored.totals.count, restored.folder, restored.log, unsaved) == (0, "/second", sys.stderr, [])


@pytest.mark.parametrize(
    "value", [itertools.count(), [lambda: 1], SimpleNamespace(remove=functools.partial(print)), eval]
)
def test_what_cannot_be_saved_is_named_and_the_rest_is_saved(carry, value):
    restored, unsaved = carry(lambda holder: vars(holder).update(value=value, other=1))
    assert (unsaved, restored.other) == (["model.value"], 1)


def test_a_function_or_a_hook_from_the_start_of_training_is_not_missed_but_a_later_one_is():
    holder, tracker = build()
    holder.value = lambda: 1
    holder[0].register_forward_hook(print)
    tracker.note_start()
    tracker.changes()
    assert tracker.unsaved == []
    holder[1].register_forward_hook(print)
    tracker.changes()
    assert len(tracker.unsaved) == 1 and tracker.unsaved[0].startswith("the hooks of model")


def test_a_dict_keeps_its_order_and_a_path_follows_the_runs_folder():
    (first, tracker), (second, other_tracker) = build(), build()
    first.losses["plain"] = first.losses.pop("plain")
    first.value = {"best": Path("/first/best.pt"), "name": "first"}
    other_tracker.restore(tracker.changes(), relocate=lambda text: text.replace("/first/", "/second/"))
    assert list(second.losses) == ["robust", "plain"]
    assert second.value == {"best": Path("/second/best.pt"), "name": "first"}


def test_only_a_tuples_class_is_called_with_a_checkpoints_items():
    def decode(tuple_class):
        known = KnownObjects()
        known.classes[name_of(tuple_class)] = tuple_class
        encoded = {"kind": "tuple", "class": name_of(tuple_class), "items": [1, 2]}
        return Decoder(known, {}, torch.device("cpu"), str).decode(encoded)

    assert decode(Pair) == Pair(1, 2)
    assert decode(Totals) is MISSING
