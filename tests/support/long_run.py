"""A run of `sweep train --output` that a test can hold in mid-run, and the weights that it must end with."""

import torch

from support.shell import eventually


def long_run_file(shell):
    """Checkpoints are saved at updates 3, 6 and 9. While the file `hold` exists, the run waits after the first."""
    return shell.toy_sweep({"lr": {"value": 0.01}}, {"budget": {"updates": 12}, "validations": 4})


def wait_until_held(shell, started, folder):
    eventually(lambda: (shell.folder / "held").exists() or started.process.poll() is not None, 180)
    assert started.process.poll() is None, started.output
    eventually((shell.folder / folder / "checkpoints" / "update3.ckpt").exists)


def largest_difference(first, second):
    """Compare two checkpoints' weights."""
    first, second = (torch.load(file, weights_only=True)["state_dict"] for file in (first, second))
    return max(float((first[name] - second[name]).abs().max()) for name in first)
