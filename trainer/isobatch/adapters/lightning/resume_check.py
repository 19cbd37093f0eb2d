"""Tells whether a run that has loaded a checkpoint is plainly another run than the one which saved it.

Data and results are reduced to sketches of a few numbers. Each is made twice, under two seeds, and only what comes out
the same both times is compared. So neither rounding nor a script's own randomness is taken for a difference.
"""

import builtins
import io
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torchmetrics import Metric

from isobatch import one_device, rng
from isobatch._compat import holders_of_open
from isobatch.adapters.lightning import _compat, loaders
from isobatch.adapters.lightning.strategy import strategy_of
from isobatch.attributes.tracker import AttributeTracker
from isobatch.batches.rows import copy_fields
from isobatch.data.loaders import sample_batches
from isobatch.data.sketches import (
    SAMPLED_ROWS,
    SEEDS,
    TOLERANCE,
    Sketches,
    first_difference,
    repeatable,
    sketch_all,
    why_data_differs,
)
from isobatch.patching import replaced
from isobatch.step import logs
from isobatch.step.metrics import BatchMetrics
from isobatch.step.outside_numbers import OutsideNumbers
from isobatch.step.preservation import preserve_state
from isobatch.step.snapshot import Snapshot

_EVALUATED_ROWS = 2
"""The number of validation rows that are evaluated, which is small enough to fit wherever the run does."""
_HALF_PRECISION_TOLERANCE = 0.1


class _CannotUndo(Exception):
    """The validation step would write to a file."""


class ResumeCheck:
    """Samples a run's data as training starts, and evaluates a few validation rows whenever it is asked to.

    All ranks must call its methods, and all get rank 0's verdict. Whatever cannot be loaded or evaluated in this way,
    such as an `IterableDataset`, is left out of the comparison.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._runner = strategy_of(trainer).require_engine().runner
        self._ranks = self._runner.ranks
        self._data: Sketches = {}
        self._validation_batches: list[Any] = []
        """Two loads of the same validation rows, which differ if the data set is random by its own choice."""
        for name, training in (("training", True), ("validation", False)):
            for loader in _compat.current_loaders(trainer, training)[:1]:
                self._sample(name, loaders.unwrap_loader(loader), training)

    def state_dict(self, batch: Any) -> dict[str, Any]:
        """Return what a checkpoint keeps of the run, which is about to train on `batch`."""
        return {
            "data": self._data,
            "results": self._results(),
            "batch": sketch_all("batch", batch),
            "world_size": self._ranks.size,
        }

    def why_data_differs(self, saved: dict[str, Any]) -> str | None:
        """Return how the data differs from the saved run's, or None if it does not."""
        return self._ranks.broadcast(why_data_differs(saved["data"], self._data))

    def why_results_differ(self, saved: dict[str, Any]) -> str | None:
        """Return how the module's results differ from those before the save, or None if they do not."""
        is_half = self._runner.runtime.bits < 32
        tolerance = _HALF_PRECISION_TOLERANCE if is_half else TOLERANCE
        name = self._ranks.broadcast(first_difference(saved["results"], self._results(), tolerance))
        return name and f"the same validation rows give another result than before the save ({name} differs)"

    def is_other_batch(self, saved: dict[str, Any], batch: Any) -> bool:
        """Return whether the batch is not the one that was due. A rank's rows compare only on as many ranks."""
        is_comparable = saved["world_size"] == self._ranks.size
        difference = is_comparable and first_difference(saved["batch"], sketch_all("batch", batch), TOLERANCE)
        return bool(self._ranks.broadcast(difference))

    def _sample(self, name: str, loader: Any, training: bool) -> None:
        requests = [(SAMPLED_ROWS, seed) for seed in SEEDS] + [(_EVALUATED_ROWS, 0) for _ in SEEDS if not training]
        data_state = AttributeTracker(tracks_arrays=False)
        data_state.track(name, loader, is_data=True)
        with suppress(Exception):  # The data set may take other keys than numbers, or need more rows to collate.
            first, second, *evaluated = sample_batches(loader, requests)
            self._data |= repeatable(*(sketch_all(f"a {name} example's field", each) for each in (first, second)))
            self._validation_batches = evaluated
        data_state.restore({})

    def _results(self) -> Sketches:
        if not self._validation_batches:
            return {}
        try:
            return repeatable(*map(self._evaluate, self._validation_batches, SEEDS))
        except Exception:  # The step may need what a hook sets up before each validation, write a file, or not fit.
            return {}

    def _evaluate(self, batch: Any, seed: int) -> Sketches:
        """Return the sketches of what the validation step logs and returns, and of its submodules' outputs."""
        trainer = self._trainer
        module = trainer.lightning_module
        layers = dict(module.named_modules())
        metrics = BatchMetrics()
        metrics.find_metrics(layers)
        sketches: Sketches = {}
        log_calls: list[logs.LogCall] = []

        def record(name: str, layer: Any, inputs: Any, output: Any) -> None:
            sketches.update(sketch_all(f"the output of {name}", output, only_real=True))

        with ExitStack() as stack:
            stack.enter_context(self._leaving_no_trace(layers))
            for name, layer in module.named_children():
                if not isinstance(layer, Metric | torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_hook(partial(record, name)))
            stack.enter_context(self._runner.runtime.capture_logs(partial(logs.record, log_calls, metrics, None)))
            rng.seed(seed)
            stack.enter_context(rng.seeded_torch(module.device, None, seed))
            output = self._run_step(batch)
        objective = self._runner.options.objective_name
        for call in log_calls:
            # Another value may be a time or a size of memory. A count of right answers may change by rounding alone.
            is_smooth = call.is_tensor and call.value is not None and (float(call.value) * _EVALUATED_ROWS) % 1
            if is_smooth and (call.name == objective or "loss" in call.name):
                sketches |= sketch_all(f"the logged {call.name}", torch.as_tensor(call.value))
        return sketches | sketch_all("the step's output", output, only_real=True)

    def _run_step(self, batch: Any) -> Any:
        trainer = self._trainer
        module = trainer.lightning_module
        arguments = [0] * _compat.takes_batch_idx(module.validation_step)
        arguments += [0] * (len(_compat.current_loaders(trainer, training=False)) > 1)
        for layer in module.modules():
            layer.training = False  # An override of `train` may change weights, as one that merges an adapter does.
        with torch.no_grad():
            batch = trainer.precision_plugin.convert_input(copy_fields(batch, copies_tensors=True))
            batch = Strategy.batch_to_device(trainer.strategy, _compat.run_before_batch_transfer(module, batch))
            with trainer.precision_plugin.val_step_context():
                return module.validation_step(batch, *arguments)

    @contextmanager
    def _leaving_no_trace(self, layers: dict[str, Any]) -> Iterator[None]:
        """Run the block as Lightning's sanity check on one device, and then undo all that it has changed."""
        trainer = self._trainer
        module = trainer.lightning_module
        variables = OutsideNumbers(layers.values())
        others = variables.holders | self._runner.runtime.outside_state()
        if any(map(_is_output_file, [*vars(module).values(), *others.values()])):
            raise _CannotUndo
        written = self._runner.written_paths
        with ExitStack() as stack:
            stack.enter_context(preserve_state(Snapshot(layers, others, written=written), module.parameters()))
            stack.enter_context(_refusing_to_write())
            for place, value in variables.read():
                stack.callback(place.write, value)
            if self._ranks.size > 1:
                stack.enter_context(one_device.active(layers.values(), has_whole_batch=True))
            trainer.sanity_checking = True
            stack.callback(setattr, trainer, "training", True)
            yield


def _is_output_file(value: Any) -> bool:
    is_open = isinstance(value, io.IOBase) and not value.closed
    return is_open and value.writable() and value not in (sys.stdout, sys.stderr)


@contextmanager
def _refusing_to_write() -> Iterator[None]:
    """Make `open` raise in this thread if it is asked to write, as a step that keeps its predictions in a file does."""
    original_open = builtins.open
    thread = threading.current_thread()

    def open_to_read(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+") and threading.current_thread() is thread:
            raise _CannotUndo
        return original_open(file, mode, *args, **kwargs)

    with ExitStack() as stack:
        for holder in holders_of_open():
            stack.enter_context(replaced(holder, "open", open_to_read))
        yield
