"""Pauses, resumes, stops, deletes or otherwise changes a sweep, whether or not its controller is running."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from isosweep.api.results import find_controller, find_database
from isosweep.protocol.operator_api import Action, ActionRequest, ActionResult
from isosweep.protocol.records import SweepSummary
from isosweep.remote_checkpoints import delete_unlisted_at_urls
from isosweep.settings import Settings

if TYPE_CHECKING:
    from isosweep.controller.controller import Controller


@dataclass(frozen=True)
class AppliedAction:
    """Holds what came of an action."""

    result: ActionResult
    has_controller: bool
    """Whether a running controller applied it. If not, the sweep starts no trial until one is started."""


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
    if not applied.has_controller and _is_copy_of_existing_folder(Settings.load()):
        return
    delete_unlisted_at_urls(applied.result.untidy)


def delete_sweep(name: str, database: str | None) -> SweepSummary:
    """Delete a sweep that has ended, through its controller if that is running, and return what it was."""
    settings = Settings.load()
    client = find_controller(settings, database)
    if client is not None:
        deleted = client.delete(name)
    else:
        from isosweep.controller import deletion

        with _open_controller(settings, database) as controller:
            deleted = deletion.delete_sweep(controller, name)
    if client is not None or not _is_copy_of_existing_folder(settings):
        delete_unlisted_at_urls(deleted.untidy)
    return deleted.sweep


def _open_controller(settings: Settings, database: str | None) -> AbstractContextManager["Controller"]:
    """Open a controller that listens on no port, for the length of one change."""
    from isosweep.controller.controller import opened

    found = find_database(settings, database)
    settings.require_writable()
    owns_wandb_sweeps = not _is_copy_of_existing_folder(settings)
    return opened(found, settings.home, settings.lease_seconds, tells_wandb=owns_wandb_sweeps)


def _is_copy_of_existing_folder(settings: Settings) -> bool:
    """Return whether the state folder is a copy of one that still exists.

    The original then owns the W&B sweeps and the checkpoint URLs, so a change to the copy must leave them alone.
    """
    original_dir = settings.copied_from()
    return original_dir is not None and os.access(original_dir, os.F_OK)
