"""Collates the examples of several accumulated batches together, and refuses a function that cannot take so many."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from isobatch import rng
from isobatch.attributes.tracker import AttributeTracker
from isobatch.batches import containers
from isobatch.errors import UsageError
from isobatch.memory import is_out_of_memory


class GroupCollate:
    """Calls a loader's collate function on a group's examples.

    Args:
        batch_size: How many examples the script would have given that function, if that is known.
        refusal: Makes the error, in the framework's words, from its cause and its remedy.
    """

    wraps_users_object = True
    """Makes an `AttributeTracker` look inside, so that the function's own random generators are seeded and saved."""

    def __init__(
        self, loader: DataLoader[Any], batch_size: int | None, size: int, refusal: Callable[[str, str], UsageError]
    ) -> None:
        self._collate = loader.collate_fn
        self._size = size
        self._refusal = refusal
        self._may_take_only_one = batch_size in (1, None) and loader.collate_fn is not default_collate

    def __call__(self, examples: Any) -> Any:
        is_in_doubt, self._may_take_only_one = self._may_take_only_one, False
        try:
            if is_in_doubt and isinstance(examples, list) and len(examples) <= self._size:
                self._require_use_of_all(examples[0])
            return self._collate(examples)
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            if isinstance(error, UsageError) or is_out_of_memory(error):
                raise
            cause = f"the loader's collate_fn fails on their examples together ({type(error).__name__}: {error})"
            raise self._refusal(cause, "Give it a collate_fn that pads examples to one shape") from error

    def _require_use_of_all(self, example: Any) -> None:
        """Refuse a function that is written for batches of one example, and would drop all the others.

        Each worker and each resumed run makes this check again, so it must leave the function's state as it was.
        """
        copies = [containers.map_tensors(example, torch.clone) for _ in range(3)]  # The function may change them.
        state = AttributeTracker(tracks_arrays=False)
        state.track("collate", self._collate, is_data=True)
        with rng.isolated(with_gpus=False):
            one, two = self._collate(copies[:1]), self._collate(copies[1:])
        state.restore({})
        has_same_shapes = bool(_shapes(one)) and _shapes(one) == _shapes(two)
        if two is copies[1] or has_same_shapes:
            cause = "the loader's collate_fn uses only one example"
            raise self._refusal(cause, "Make collate_fn and the training step take several")


def _shapes(batch: Any) -> list[Any]:
    return [leaf.shape for leaf in containers.leaves(batch) if containers.is_array(leaf)]
