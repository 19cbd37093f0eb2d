"""Imported once by the fork server, so that trials start warm. Nothing here may touch CUDA or start wandb-core."""

import gc
from contextlib import suppress
from importlib import import_module

gc.disable()  # importing makes little garbage, and looking for it takes a fifth of the time
for _name in ("isosweep.trial.actions", "torch._dynamo", "isobatch.recipes.hubert.assemble"):
    with suppress(Exception):  # a broken install is reported by the survey, or by the trial that needs it
        import_module(_name)

gc.freeze()  # collections in trials then neither scan these objects nor copy their pages
gc.enable()
