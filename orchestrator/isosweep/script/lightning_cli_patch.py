"""Lets the trials of a LightningCLI program share a folder, in which LightningCLI saves only one config."""

from __future__ import annotations

import functools
from typing import Any

from isosweep.script import connection


def patch(module: Any) -> None:
    """Save the config under the trial's own name if the usual file exists. LightningCLI would end the program."""
    original = module.SaveConfigCallback.setup

    @functools.wraps(original)
    def setup(callback: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(callback, *args, **kwargs)
        except RuntimeError as error:
            if "to NOT exist" not in str(error):
                raise
            callback.config_filename = f"config-{connection.trial_info()['run_id']}.yaml"
            callback.overwrite = True
            callback.multifile = False  # Its other files would have the names of the user's own.
            original(callback, *args, **kwargs)

    module.SaveConfigCallback.setup = setup
