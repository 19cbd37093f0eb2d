"""Makes a `Trainer`'s batches follow from its seed and their place, so that a run can start at any of them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from torch.utils.data import DataLoader, IterableDataset
from transformers import DataCollatorForLanguageModeling, Trainer

from isobatch import rng
from isobatch.attributes.tracker import AttributeTracker, Changes
from isobatch.data import loaders
from isobatch.data.passes import iterate_seeded, read_one_ahead
from isobatch.data.shards import BatchDataset, RankSampler, WorkerStart, identity
from isobatch.distributed import Ranks
from isobatch.patching import replaced

# These keep the seeds of the two kinds of pass apart. Changing one changes every run's result.
_TRAINING = 1
_EVALUATION = 0

_COPIED_OPTIONS = ("pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
"""The arguments that a rebuilt DataLoader takes from the trainer's. Workers that persist would keep their draws."""


class OrderedLoader:
    """Stands in for one of a trainer's loaders. Each epoch has its own seed, and each evaluation the same one.

    A loader that draws indices gives the same batches with any number of workers, so it gets at most `max_workers`.
    A stream keeps the script's number, which decides its order, and is resumed by reading past the earlier batches.
    """

    def __init__(self, loader: Any, trainer: Trainer, ranks: Ranks, max_workers: int | None, is_training: bool) -> None:
        self.loader = getattr(loader, "base_dataloader", loader)
        """The loader without Accelerate's wrapper, which would read ahead and move each batch to the device."""
        self.epoch = 0
        self.first_batch = 0
        """Where the next pass starts."""
        self.latest_batch: Any = None
        self.state_at_epoch_start: Changes = {}
        """What the sampler or the stream held as this epoch began."""
        self.state_to_restore: Changes | None = None
        """What they must hold as the next epoch begins, if that is one which a resumed run makes again."""
        self.before_pass: Callable[[], object] | None = None
        """A function to call once, before that state is restored."""
        args = trainer.args
        self._key = rng.key_of(args.seed if args.data_seed is None else args.data_seed, _kind(is_training))
        self._evaluation_wrapper = loader if isinstance(loader, DataLoaderStateMixin) and not is_training else None
        self._ranks = ranks
        self._max_workers = max_workers
        self._source_state = AttributeTracker()
        _use_global_generators(trainer.data_collator)
        loaders.unshard_distributed_samplers(self.loader)
        if is_training:
            has_indices = loaders.draws_indices(self.loader)
            self._source_state.track(
                "order", self._sampler if has_indices else self.loader, enters_data=not has_indices
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        key = rng.key_of(self._key, self.epoch)
        first, self.first_batch = self.first_batch, 0
        if loaders.draws_indices(self.loader):
            batches: Iterable[Any] = self._indexed_loader(key, first)
        else:
            batches = iterate_seeded(self._streaming_loader(), key, first)
        if self._evaluation_wrapper is not None:
            batches = _announcing_last(batches, self._evaluation_wrapper)
        for self.latest_batch in batches:
            yield self.latest_batch

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch, and tell the samplers and the data set. The trainer calls this just before each pass."""
        self.epoch = epoch
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        samplers = [batch_sampler, getattr(batch_sampler, "sampler", getattr(self.loader, "sampler", None))]
        for part in (self.loader, *samplers, getattr(self.loader, "dataset", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if self.before_pass is not None:
            self.before_pass()
            self.before_pass = None
        if self.state_to_restore is not None:
            self._source_state.restore(self.state_to_restore)
            self.state_to_restore = None
        self.state_at_epoch_start = self._source_state.changes()

    @property
    def _sampler(self) -> Any:
        return self.loader.sampler if self.loader.batch_sampler is None else self.loader.batch_sampler

    def _indexed_loader(self, key: int, first: int) -> DataLoader[Any]:
        """Return a loader that follows rank 0's sampler, and seeds the loading of each batch by its place."""
        loader = self.loader

        def with_keys(sampler: Iterable[Any]) -> Iterator[tuple[int, Any]]:
            for index, item in enumerate(read_one_ahead(iterate_seeded(sampler, key, first)), first):
                yield rng.key_of(key, index), item

        batched = loader.batch_sampler is not None
        options = self._copied_options()
        options["worker_init_fn"] = WorkerStart(loader.worker_init_fn)
        return DataLoader(
            BatchDataset(loader.dataset, loader.collate_fn, batched),
            batch_size=None,
            sampler=RankSampler(self._sampler, batched, self._ranks, shards=False, with_keys=with_keys, group=1),
            collate_fn=identity,
            num_workers=min(loader.num_workers, self._max_workers or loader.num_workers),
            generator=torch.Generator(),  # It would otherwise draw from the global one.
            **options,
        )

    def _streaming_loader(self) -> Iterable[Any]:
        loader = self.loader
        if type(loader) is not DataLoader or not isinstance(loader.dataset, IterableDataset):
            return loader  # type: ignore[no-any-return]
        names = ("batch_size", "collate_fn", "drop_last", "num_workers")
        return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names}, **self._copied_options())

    def _copied_options(self) -> dict[str, Any]:
        return {name: getattr(self.loader, name) for name in _COPIED_OPTIONS}


@contextmanager
def seeded_evaluation(trainer: Trainer, ranks: Ranks, max_workers: int | None) -> Iterator[None]:
    """Give each evaluation in the block the same batches and random numbers, and leave the script's own as they are."""

    def ordered(get_loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = get_loader(*args, **kwargs)
        is_ordered = isinstance(loader, OrderedLoader)
        return loader if is_ordered else OrderedLoader(loader, trainer, ranks, max_workers, is_training=False)

    with ExitStack() as stack:
        stack.enter_context(rng.isolated())
        stack.enter_context(replaced(trainer.args, "dataloader_persistent_workers", False))  # No loader is then kept.
        for name in ("get_eval_dataloader", "get_test_dataloader"):
            stack.enter_context(replaced(trainer, name, partial(ordered, getattr(trainer, name))))
        seed_generators(trainer, _EVALUATION)
        yield


def seed_generators(trainer: Trainer, *place: int) -> None:
    """Seed the global generators for that place in the trainer's run."""
    key = rng.key_of(trainer.args.seed, *place)
    rng.seed(key)
    if trainer.args.device.type == "cuda":
        torch.cuda.manual_seed(key)


def _announcing_last(batches: Iterable[Any], wrapper: DataLoaderStateMixin) -> Iterator[Any]:
    """Yield the batches, and tell Accelerate of the last, as its wrapper would.

    By that the trainer weights a short last batch's loss, and asks for the result under `batch_eval_metrics`.
    """
    end = object()
    wrapper.begin()
    try:
        for batch, following in pairwise(chain(batches, [end])):
            wrapper.end_of_dataloader = following is end
            yield batch
    finally:
        wrapper.end()


def _kind(is_training: bool) -> int:
    return _TRAINING if is_training else _EVALUATION


def _use_global_generators(collator: Any) -> None:
    """Take away a masking collator's own seed, from which it makes another generator in each loader worker."""
    if isinstance(collator, DataCollatorForLanguageModeling):
        collator.seed = collator.generator = None
