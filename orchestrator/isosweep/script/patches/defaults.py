"""Sets the defaults that would otherwise differ between machines, in a program whose trainer is replaced.

Each library gets them as it is imported, so whatever the program sets itself comes later and wins.
"""

from __future__ import annotations

import warnings
from typing import Any

from isosweep.script import connection


def set_defaults(module: Any) -> None:
    """Seed `random`, `numpy.random` or `torch` with the sweep's seed, and allow TF32 only if the sweep does."""
    info = connection.trial_info()
    if module.__name__ == "torch":
        module.manual_seed(info["seed"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch 2.9 advises the script against these flags, which it has not set.
            module.backends.cuda.matmul.allow_tf32 = module.backends.cudnn.allow_tf32 = info["tf32"]
    else:
        module.seed(info["seed"])
