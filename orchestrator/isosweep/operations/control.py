"""Pauses, resumes, stops, deletes or otherwise changes a sweep, whether or not its controller is running."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from isosweep.checkpoints.remote import StoreError, delete_unlisted_at_urls
from isosweep.operations import url_deletion
from isosweep.operations.results import find_controller, find_database
from isosweep.operations.unfinished import describe_unfinished
from isosweep.protocol.operator_api import Action, ActionRequest, ActionResult
from isosweep.protocol.records import SweepSummary
from isosweep.settings import Settings
from isosweep.storage.job_folders import noted_job

if TYPE_CHECKING:
    from isosweep.client.operator_client import OperatorClient
    from isosweep.controller.controller import Controller


@dataclass(frozen=True)
class AppliedAction:
    """Holds the result of an action such as `pause`, and says who applied it."""

    result: ActionResult
    has_controller: bool
    """Whether a running controller applied the action. If not, the sweep starts no trial until one is started."""


def apply_action(action: Action, request: ActionRequest, database: str | None) -> AppliedAction:
    """Apply an action through the running controller, or straight to the database if there is none.

    After an action that can end trials, pass the result to `delete_unused_checkpoints`.
    """
    settings = Settings.load()
    client = find_controller(settings, database)
    if client is not None:
        return AppliedAction(client.apply_action(action, request), has_controller=True)

    from isosweep.controller import actions  # Slow to import, and needless if a controller is running.

    with _open_controller(settings, database) as controller:
        return AppliedAction(actions.apply_action(controller, action, request), has_controller=False)


def delete_unused_checkpoints(applied: AppliedAction) -> None:
    """Delete the checkpoints at the sweep's `checkpoint_url` that the action has left with no use.

    This falls to the caller because the controller opens no URL that a sweep file names.
    """
    if not applied.has_controller and Settings.load().is_copy_of_existing_folder():
        return
    delete_unlisted_at_urls(applied.result.folders_to_clean)


def delete_sweep(name: str, database: str | None, on_warning: Callable[[str], None]) -> SweepSummary:
    """Delete a sweep that has ended, through its controller if that is running, and return what it was.

    Checkpoints at its `checkpoint_url` that cannot be deleted now give a warning, and are left to later commands.
    """
    settings = Settings.load()
    client = find_controller(settings, database)
    owns_url = client is not None or not settings.is_copy_of_existing_folder()
    note = url_deletion.make_note(settings, name, database, has_controller=client is not None) if owns_url else None
    if note is None:
        return _delete_from_state_folder(settings, client, name, database)

    with noted_job(settings.home, "url") as job:
        job.save_note(note)
        deleted = _delete_from_state_folder(settings, client, name, database)
        try:
            url_deletion.delete_folders(job, note)
        except StoreError as error:
            on_warning(describe_unfinished(job, error))
    return deleted


def _delete_from_state_folder(
    settings: Settings, client: "OperatorClient | None", name: str, database: str | None
) -> SweepSummary:
    """Have a controller delete all of the sweep but what is at its `checkpoint_url`."""
    if client is not None:
        return client.delete(name)

    from isosweep.controller import deletion

    with _open_controller(settings, database) as controller:
        return deletion.delete_sweep(controller, name)


def _open_controller(settings: Settings, database: str | None) -> AbstractContextManager["Controller"]:
    """Open a controller that listens on no port, for the length of one change."""
    from isosweep.controller.controller import opened

    found = find_database(settings, database)
    settings.require_writable()
    owns_wandb_sweeps = not settings.is_copy_of_existing_folder()
    return opened(found, settings.home, settings.lease_seconds, tells_wandb=owns_wandb_sweeps)
