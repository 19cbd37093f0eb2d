"""Finds what a step keeps of its rows for the script's hooks, where a rank's own rows will not do for those.

Under `hide_ranks`, hooks must find what one device would have left. A step that keeps anything of its rows therefore
runs on the whole batch on every rank. Only the totals of torchmetrics are added up afterwards instead.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from isobatch.batches.batch import LOSS
from isobatch.dependence import Dependence
from isobatch.engine.batch_run import BatchRun
from isobatch.step.changes import is_cache
from isobatch.step.runner import MicroBatchResult, StepRunner


def find_kept_rows(
    runner: StepRunner, run: BatchRun, results: list[MicroBatchResult], is_forced: bool
) -> Dependence | None:
    """Return why every rank must run the step on the whole batch, after it has run these micro-batches, if it must."""
    assert run.metric_totals is not None
    changes = run.snapshot.changes()
    if is_forced:  # The user has accepted an inexact model, such as one with a micro-batch's running statistics.
        changes = {path: value for path, value in changes.items() if not _is_buffer(path, runner.layers)}
    names = [path for path in changes if not is_cache(path, runner.layers)]
    names += run.metric_totals.names_that_cannot_be_added()
    if names:
        return Dependence(f"the step changes {min(names)}, which would hold only one device's rows")
    is_training = run.step_input.is_training
    if run.step.reads_output and not all(_is_same_on_all_ranks(result.output, is_training) for result in results):
        return Dependence("the script reads the step's output, which would hold only one device's rows")
    return None


def _is_same_on_all_ranks(output: Any, is_training: bool) -> bool:
    is_only_loss = isinstance(output, Tensor) or (isinstance(output, Mapping) and output.keys() == {LOSS})
    return output is None or (is_training and is_only_loss)


def _is_buffer(path: str, layers: Mapping[str, nn.Module]) -> bool:
    owner, _, name = path.rpartition(".")
    return owner in layers and name in dict(layers[owner].named_buffers(recurse=False))
