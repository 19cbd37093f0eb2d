"""`sweep init` and `sweep check`."""

import shlex
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from isosweep import source_code
from isosweep.cli import output
from isosweep.errors import InputError
from isosweep.sweepfile.loader import load
from isosweep.sweepfile.schema import Sweep


def read(path: Path, settings: Sequence[str], is_search: bool, **keys: str | int | None) -> Sweep:
    loaded = load(path, settings, **keys)
    for warning in loaded.warnings if is_search else loaded.trial_warnings:
        output.note(f"warning: {warning}")
    if not loaded.sweep.is_runnable:
        raise InputError(f"{path} names nothing to run. Add --program train.py, or --recipe module:function.")
    return loaded.sweep


def init(path: Path) -> None:
    template = (files("isosweep") / "templates" / "hubert.yaml").read_text(encoding="utf-8")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template.replace("sweeps/hubert.yaml", shlex.quote(str(path))))
    except FileExistsError:
        raise InputError(
            f"{path} already exists, and was left as it is. Give another name: sweep init NAME.yaml"
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give a path in a folder that exists.") from None
    output.say(f"Wrote {path}. Run it with:\n  sweep launch {shlex.quote(str(path))} --agents 2")


def check(path: Path, settings: Sequence[str], count: int, as_json: bool, **keys: str | None) -> None:
    loaded = load(path, settings, **keys)
    sweep, warnings = loaded.sweep, [*loaded.warnings, *source_code.code_warnings(loaded.sweep)]
    count = min(count, sweep.trial_limit or count) if sweep.method == "grid" else count
    samples = [sweep.sample(number) for number in range(count)]
    if as_json:
        output.print_json({"warnings": warnings, "samples": samples})
        return
    for warning in warnings:
        output.note(f"warning: {warning}")
    aim = f"{sweep.metric.goal} {sweep.metric.name}" if sweep.metric else "run, with no metric,"
    output.say(f"{path} is valid: sweep {sweep.name} will {aim} by {sweep.method} search.")
    if samples:
        output.console.print(
            output.table(list(sweep.parameters), ([*map(sample.get, sweep.parameters)] for sample in samples))
        )
