"""Deletes a sweep that has ended: its study, its rows and its files. Nothing of W&B's is touched."""

import shutil

import optuna

from isosweep.controller.controller import Controller
from isosweep.errors import InputError
from isosweep.protocol.operator_api import Deletion
from isosweep.protocol.records import OPEN_STATES, SweepSummary, TrialCheckpoints
from isosweep.search.study import study_names
from isosweep.storage.sweep_files import own_paths, shared_paths, size_on_disk


def delete_sweep(controller: Controller, name: str) -> Deletion:
    """Delete the sweep. Raises `InputError`, and changes nothing, if there is none or it has not ended.

    The study goes first, since it can be made again from the tables, and the files last. Shipped code stays for as long
    as another sweep has the same.
    """
    services = controller.services
    with controller.submit_lock:  # A launch must not come to rely on an archive that is being deleted.
        with controller.locked():
            stored = services.reader.sweep(name)
            if stored.state in OPEN_STATES:
                raise InputError(f"Sweep {name} has not ended. End it first, with `sweep stop` or `sweep cancel`.")
            status = services.reader.status(name)
            trials = services.reader.trial_rows(stored.id)
            if name in study_names(services.studies):
                optuna.delete_study(study_name=name, storage=services.studies)
            services.writer.delete_sweep(stored.id)
            controller.forget_sweep(name)
            in_use = {digest for other in services.reader.all_sweeps() for digest in other.archives or ()}

        unused = set(stored.archives or ()) - in_use
        paths = [*own_paths(controller.state_dir, stored, trials), *shared_paths(controller.state_dir, unused)]
        summary = SweepSummary(**dict(status), created_at=stored.created_at, bytes=size_on_disk(paths))
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    url = stored.spec.training.checkpoint_url
    folders = [TrialCheckpoints(url=url, folder=row.run_id, attempts=row.attempts, checkpoints=[]) for row in trials]
    return Deletion(sweep=summary, untidy=folders if url else [])
