"""Holds `sweep train`, `probe`, `verify`, `prepare` and `export`, which work with no controller.

Their flags are here. The work is done in a trial's process, which `local_trial.py` starts.
"""

import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from isosweep.cli.options import (
    AsJson,
    MaxMicroBatch,
    MemoryLimit,
    Overrides,
    Program,
    Recipe,
    SweepFile,
    read_sweep,
)


def train(
    file: SweepFile,
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    memory_limit: MemoryLimit = None,
    max_micro_batch: MaxMicroBatch = None,
    output_dir: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="DIR", help="Keep checkpoints and the final weights here, and go on from them."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run one trial with no controller: the seed's first sample, but for --set."""
    from isosweep.agent.devices import DeviceLimits
    from isosweep.cli import local_trial, long_run, output

    sweep = read_sweep(file, overrides, is_search=False, program=program, recipe=recipe)
    limits = DeviceLimits(memory_limit=memory_limit, max_micro_batch=max_micro_batch)
    if output_dir is not None:
        long_run.run(sweep, limits, output_dir, as_json)
        return
    if any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")):
        output.print_warning("each rank trains a trial of its own. For them to train one together, add --output DIR.")
    local_trial.run_job("train", sweep, limits, as_json)


def probe(
    file: SweepFile,
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    memory_limit: MemoryLimit = None,
    max_micro_batch: MaxMicroBatch = None,
    as_json: AsJson = False,
) -> None:
    """Measure what fits on this device, and show the plan, without training."""
    _run_first_sample("probe", file, overrides, program, recipe, memory_limit, max_micro_batch, as_json)


def verify(
    file: SweepFile,
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    memory_limit: MemoryLimit = None,
    max_micro_batch: MaxMicroBatch = None,
    as_json: AsJson = False,
) -> None:
    """Run one update at two splits, and say whether and why the gradients differ."""
    _run_first_sample("verify", file, overrides, program, recipe, memory_limit, max_micro_batch, as_json)


def prepare(
    file: SweepFile,
    overrides: Overrides = None,
    download: Annotated[
        list[str] | None,
        Option(
            metavar="PART", help="First fetch this part of LibriSpeech into data.root: train-clean-100, train-960..."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Do a recipe's data work ahead of the sweep. Interrupted, it goes on where it stopped."""
    from isosweep.agent.devices import DeviceLimits
    from isosweep.cli import local_trial

    sweep = read_sweep(file, overrides, is_search=False)
    local_trial.run_job("prepare", sweep, DeviceLimits(), as_json, downloads=download or ())


def export(
    checkpoint: Annotated[Path, Argument(help="From `sweep best --checkpoint`.", show_default=False)],
    target: Annotated[Path, Argument(help="The new file.", show_default=False)],
    recipe: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="The recipe whose export hook to call. Default: hubert.")
    ] = None,
) -> None:
    """Write a HuBERT checkpoint's encoder as a state dict for torchaudio."""
    from isosweep.cli import local_trial
    from isosweep.recipes import DEFAULT_RECIPE

    local_trial.export_weights(checkpoint, target, recipe or DEFAULT_RECIPE)


def _run_first_sample(
    action: Literal["probe", "verify"],
    file: Path,
    overrides: list[str] | None,
    program: str | None,
    recipe: str | None,
    memory_limit: int | None,
    max_micro_batch: float | None,
    as_json: bool,
) -> None:
    """Read the flags that `probe` and `verify` share, and run the action."""
    from isosweep.agent.devices import DeviceLimits
    from isosweep.cli import local_trial

    sweep = read_sweep(file, overrides, is_search=False, program=program, recipe=recipe)
    limits = DeviceLimits(memory_limit=memory_limit, max_micro_batch=max_micro_batch)
    local_trial.run_job(action, sweep, limits, as_json)
