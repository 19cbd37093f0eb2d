"""The flags of the commands that work with no controller."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from isosweep.cli.commands.options import File, Json, MaxMicroBatch, MemoryLimit, Program, Recipe, Set

app = typer.Typer()


def _alone(action: str, summary: str) -> None:
    @app.command(action, help=summary)
    def command(
        file: File,
        settings: Set = None,
        program: Program = None,
        recipe: Recipe = None,
        memory_limit: MemoryLimit = None,
        max_micro_batch: MaxMicroBatch = None,
        as_json: Json = False,
    ) -> None:
        from isosweep.agent.devices import DeviceLimits
        from isosweep.cli import alone, files

        limits = DeviceLimits(memory_limit=memory_limit, max_micro_batch=max_micro_batch)
        alone.run(action, files.read(file, settings or [], False, program=program, recipe=recipe), limits, as_json)


_alone("train", "Run one trial with no controller: the seed's first sample, but for --set.")
_alone("probe", "Measure what fits on this device, and show the plan, without training.")
_alone("verify", "Run one update at two splits, and say whether and why the gradients differ.")


@app.command()
def prepare(
    file: File,
    settings: Set = None,
    download: Annotated[
        list[str] | None,
        Option(
            metavar="PART", help="First fetch this part of LibriSpeech into data.root: train-clean-100, train-960..."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Do a recipe's data work ahead of the sweep. Interrupted, it goes on where it stopped."""
    from isosweep.agent.devices import DeviceLimits
    from isosweep.cli import alone, files

    alone.run("prepare", files.read(file, settings or [], False), DeviceLimits(), as_json, download or ())


@app.command()
def export(
    checkpoint: Annotated[Path, Argument(help="From `sweep best --checkpoint`.", show_default=False)],
    target: Annotated[Path, Argument(help="The new file.", show_default=False)],
) -> None:
    """Write a HuBERT checkpoint's encoder as a state dict for torchaudio."""
    from isosweep.cli import alone

    alone.export(checkpoint, target)
