"""Holds `sweep train`, `compare`, `probe`, `verify`, `prepare` and `export`, which work with no controller.

Their flags are here. The work is done in a trial's process, which `local_trial.py` starts.
"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from isosweep.cli.options import (
    AsJson,
    MaxMicroBatch,
    MemoryLimit,
    Overrides,
    Program,
    Python,
    Recipe,
    SweepFile,
    memory_option,
    read_sweep,
)


def train(
    file: SweepFile,
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    memory_limit: MemoryLimit = None,
    max_micro_batch: MaxMicroBatch = None,
    python: Python = None,
    output_dir: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="DIR", help="The folder for checkpoints and weights. A rerun resumes from it."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train one trial of a sweep file here, without starting a sweep. Use --set to choose its parameters."""
    from isosweep import program_python
    from isosweep.agent.devices import DeviceLimits
    from isosweep.cli import local_trial, long_run, output

    program_python.choose(python)
    sweep = read_sweep(file, overrides, is_search=False, program=program, recipe=recipe)
    limits = DeviceLimits(memory_limit=memory_limit, max_micro_batch=max_micro_batch)
    if output_dir is not None:
        long_run.run(sweep, limits, output_dir, as_json)
        return
    if any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")):
        output.print_warning("each rank trains a trial of its own. For them to train one together, add --output DIR.")
    local_trial.run_job("train", sweep, limits, as_json)


def compare(
    file: SweepFile,
    memory_limits: Annotated[
        list[int], memory_option(help="The memory for tensors in one run, such as 2GiB. Give it once for each run.")
    ],
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    python: Python = None,
) -> None:
    """Train one trial under several memory limits, and compare.

    The trial is the file's first draw, as in `sweep train`. For the best trial, give the file of `sweep best --yaml`.
    """
    from isosweep import program_python
    from isosweep.cli import local_trial

    program_python.choose(python)
    local_trial.compare(read_sweep(file, overrides, is_search=False, program=program, recipe=recipe), memory_limits)


def probe_or_verify(
    context: Context,
    file: SweepFile,
    overrides: Overrides = None,
    program: Program = None,
    recipe: Recipe = None,
    memory_limit: MemoryLimit = None,
    max_micro_batch: MaxMicroBatch = None,
    as_json: AsJson = False,
) -> None:
    """Run `sweep probe` or `sweep verify`, which take the same flags. `commands.py` has their help."""
    from isosweep.agent.devices import DeviceLimits
    from isosweep.cli import local_trial

    sweep = read_sweep(file, overrides, is_search=False, program=program, recipe=recipe)
    limits = DeviceLimits(memory_limit=memory_limit, max_micro_batch=max_micro_batch)
    local_trial.run_job("probe" if context.info_name == "probe" else "verify", sweep, limits, as_json)


def prepare(
    file: SweepFile,
    overrides: Overrides = None,
    download: Annotated[
        list[str] | None,
        Option(metavar="PART", help="Download this part of LibriSpeech into data.root, such as train-960."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Prepare a recipe's data before a sweep. After an interruption, it goes on where it stopped."""
    from isosweep.agent.devices import DeviceLimits
    from isosweep.cli import local_trial

    sweep = read_sweep(file, overrides, is_search=False)
    local_trial.run_job("prepare", sweep, DeviceLimits(), as_json, downloads=download or ())


def export(
    checkpoint: Annotated[Path, Argument(help="The file that `sweep best --checkpoint` wrote.", show_default=False)],
    target: Annotated[Path, Argument(help="The new file to write the weights to.", show_default=False)],
    recipe: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="The recipe whose export hook to call. Default: hubert.")
    ] = None,
) -> None:
    """Write a checkpoint's weights for use elsewhere. By default, write HuBERT's encoder for torchaudio."""
    from isosweep.cli import local_trial
    from isosweep.recipes import DEFAULT_RECIPE

    local_trial.export_weights(checkpoint, target, recipe or DEFAULT_RECIPE)
