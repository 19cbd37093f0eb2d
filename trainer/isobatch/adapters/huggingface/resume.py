"""Defines `TrainerResume`, which saves a `Trainer` between two updates and continues it as if it had never stopped."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from isobatch.adapters.huggingface import _compat, checkpoints
from isobatch.adapters.huggingface.checkpoints import SECTION, RunState
from isobatch.adapters.huggingface.data_order import OrderedLoader, seed_generators
from isobatch.adapters.huggingface.steps import Steps
from isobatch.attributes import optimizer_groups
from isobatch.attributes.tracker import AttributeTracker
from isobatch.data import sketches
from isobatch.data.loaders import sample_batches
from isobatch.errors import ResumeError
from isobatch.memory import is_out_of_memory
from isobatch.patching import replaced

# These keep the seeds of epochs and updates apart. Changing one changes every run's result.
_EPOCH = 2
_UPDATE = 3


class TrainerResume(TrainerCallback):
    """Makes every random number of one call of `train` follow from the seed and the place in the run.

    A checkpoint is taken in `on_step_begin`, when the last update's logging, evaluation and saving are all done. A run
    that resumes starts as the first did, and loads the checkpoint before its first epoch. The script's hooks for that
    epoch then run again, and set up whatever cannot be saved. At the first batch the state is loaded once more, which
    undoes whatever else they did. This callback must come before the script's.

    Args:
        checkpoint: A file with what `state_dict` returned, from which `train` continues.
        max_loader_workers: The most workers for a loader that draws indices. The batches do not depend on it.
        refuses_other_data: Whether to raise `ResumeError` if the data is plainly not the checkpoint's.
        relocate: Gives what a path among the saved attributes becomes, if the run's folder has moved.

    Its attributes mean what those of `isobatch.ExactResume` do.
    """

    def __init__(
        self,
        steps: Steps,
        checkpoint: Path | None = None,
        max_loader_workers: int | None = None,
        refuses_other_data: bool = True,
        relocate: Callable[[str], str] = str,
    ) -> None:
        self.received_sigterm = False
        self.unsaved: list[str] = []
        self.inexact_because: list[str] = []
        self.saved = None if checkpoint is None else checkpoints.read(checkpoint)
        """The checkpoint, until it has been loaded for the last time. Changes to it before then are loaded too."""
        self._steps = steps
        self._trainer: Any = steps.trainer
        self._max_loader_workers = max_loader_workers
        self._refuses_other_data = refuses_other_data
        self._relocate = relocate
        self._loader: Any = None
        self._run: Any = None
        self._data: sketches.Sketches = {}
        self._batch_index = -1
        """The place in its epoch of the latest batch that has begun."""
        self._has_begun_epoch = False
        self._until_first_epoch = ExitStack()

    @property
    def has_checkpoint(self) -> bool:
        """Return whether there is a checkpoint that is still to be loaded."""
        return self.saved is not None

    @contextmanager
    def training(self) -> Iterator[None]:
        """Order the trainer's data in the block, start its loop at the checkpoint, and only take note of SIGTERM."""
        trainer = self._trainer
        with ExitStack() as stack:
            stack.enter_context(self._until_first_epoch)
            get_loader = partial(self._get_loader, trainer.get_train_dataloader)
            stack.enter_context(replaced(trainer, "get_train_dataloader", get_loader))
            stack.enter_context(_compat.skipping_batches_with(trainer, self._skip_batches))
            if self.saved is not None:
                stack.enter_context(_compat.starting_at(trainer, *self.saved[SECTION]["position"]))
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self._on_sigterm))
            yield

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint for `checkpoints.write`, and set `unsaved`. Call it on all ranks, in `on_step_begin`."""
        checkpoint: dict[str, Any] = self._run.state_dict()
        self.unsaved = checkpoint[SECTION]["attributes"]["unsaved"]
        checkpoint[SECTION] |= {
            "position": (self._loader.epoch, self._batch_index),
            "order": self._loader.state_at_epoch_start,
            "data": self._data,
            "batch": sketches.sketch_all("batch", self._loader.latest_batch),
        }
        return checkpoint

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        assert self._steps.engine is not None
        self._data = _sample_data(self._loader.loader)
        self._run = RunState(self._trainer, self._steps.engine, self._relocate)
        if self.saved is not None:
            self._check_data(self.saved[SECTION]["data"])
            self._until_first_epoch.enter_context(replaced(args, "eval_on_start", False))

    def on_epoch_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._batch_index = -1
        if not self._has_begun_epoch:
            self._has_begun_epoch = True
            self._until_first_epoch.close()
            self._run.tracker.note_start()
            if self.saved is not None:
                self._load(self.saved)
                self._loader.state_to_restore = self.saved[SECTION]["order"]
                self._loader.before_pass = partial(self._load, self.saved)
                optimizer_groups.ignore_repeated_groups(self._trainer.optimizer.optimizer)
        first_update = state.global_step - (0 if self.saved is None else self.saved[SECTION]["position"][1])
        seed_generators(self._trainer, _EPOCH, first_update)

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._batch_index += 1
        if self.saved is not None:
            self._finish_resuming(self.saved)
            self.saved = None
        seed_generators(self._trainer, _UPDATE, state.global_step)

    def _get_loader(self, get_loader: Callable[[], Any]) -> Any:
        """Return the loader of the trainer's loop. A callback that asks for another gets it as it is."""
        loader = get_loader()
        if self._loader is not None:
            return loader
        ranks = self._steps.ranks
        self._loader = OrderedLoader(loader, self._trainer, ranks, self._max_loader_workers, is_training=True)
        return self._loader

    def _skip_batches(self, loader: Any, count: int) -> Any:
        loader.first_batch = count
        self._batch_index = count - 1
        return loader

    def _load(self, saved: dict[str, Any]) -> list[str]:
        try:
            shortfalls: list[str] = self._run.load_state_dict(saved)
        except (RuntimeError, ValueError, KeyError) as error:
            if is_out_of_memory(error):
                raise
            raise ResumeError(f"its checkpoint does not load ({type(error).__name__}: {error})") from error
        return shortfalls

    def _finish_resuming(self, saved: dict[str, Any]) -> None:
        """Load the checkpoint for the last time, and find out whether this is the run that was saved."""
        extras = saved[SECTION]
        if (self._loader.epoch, self._batch_index) != tuple(extras["position"]):
            raise ResumeError("its trainer's own loop has not started at the checkpoint's batch")
        optimizer_groups.stop_ignoring_repeated_groups(self._trainer.optimizer.optimizer)
        self.inexact_because += self._load(saved)
        batch = sketches.sketch_all("batch", self._loader.latest_batch)
        if self._steps.ranks.broadcast(sketches.first_difference(extras["batch"], batch, sketches.TOLERANCE)):
            self.inexact_because.append("its next batch is not the one that was due")

    def _check_data(self, saved: sketches.Sketches) -> None:
        difference = self._steps.ranks.broadcast(sketches.why_data_differs(saved, self._data))
        if difference is not None and self._refuses_other_data:
            raise ResumeError(difference)
        if difference is not None:
            self.inexact_because.append(difference)

    def _on_sigterm(self, signal_number: int, frame: object) -> None:
        self.received_sigterm = True


def _sample_data(loader: Any) -> sketches.Sketches:
    """Return the sketches of a few examples, as far as they come out the same twice. A stream gives none."""
    data_state = AttributeTracker(tracks_arrays=False)
    data_state.track("loader", loader, is_data=True)
    found: sketches.Sketches = {}
    with suppress(Exception):  # The data set may take other keys than numbers, or need more rows to collate.
        samples = sample_batches(loader, [(sketches.SAMPLED_ROWS, seed) for seed in sketches.SEEDS])
        found = sketches.repeatable(*(sketches.sketch_all("a training example's field", each) for each in samples))
    data_state.restore({})
    return found
