"""Makes Accelerate act as in a single process, so that a `Trainer` on several ranks sees one device.

Every rank then loads each batch whole, no DDP wrapper is added, and gathering returns what it was given. The core
shares out the rows and sums the gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import AutocastKwargs
from transformers import Trainer

from isobatch.patching import replaced

_COLLECTIVES = ("gather", "gather_for_metrics", "pad_across_processes", "reduce")


@contextmanager
def one_process(accelerator: Accelerator, as_first: bool = False) -> Iterator[None]:
    """Tell Accelerate and the trainer's arguments that there is one process.

    With `as_first`, this process also has the index 0. That will not do for code that writes files or logs.
    """
    with ExitStack() as stack:
        if accelerator.state.num_processes > 1 or accelerator.state.process_index:
            for state in (PartialState(), accelerator.state):
                stack.enter_context(replaced(state, "num_processes", 1))
                stack.enter_context(replaced(state, "distributed_type", DistributedType.NO))
                if as_first:
                    stack.enter_context(replaced(state, "process_index", 0))
        yield


def hide_processes(trainer: Trainer) -> None:
    """Make the trainer's accelerator prepare models and loaders, and gather, as it would in one process."""
    accelerator = trainer.accelerator
    for name in (*_COLLECTIVES, "prepare_model", "prepare_data_loader"):
        setattr(accelerator, name, _in_one_process(accelerator, getattr(accelerator, name)))
    gathers_objects = trainer.args.eval_use_gather_object
    trainer.gather_function = partial(accelerator.gather_for_metrics, use_gather_object=gathers_objects)
    accelerator.dataloader_config.dispatch_batches = False
    accelerator.dataloader_config.split_batches = False
    # After a check's pass under `no_grad`, autocast's cache would give weights that get no gradient.
    accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)


def _in_one_process(accelerator: Accelerator, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with one_process(accelerator, as_first=True):
            return method(*args, **kwargs)

    return call
