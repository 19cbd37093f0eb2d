"""Creates a native W&B sweep in a process of its own. It reads a request as JSON, and prints its reply as JSON.

The client sends a request again when its reply is slow or lost, and each one would make a sweep. So here a request is
sent once, and a later try first looks for the sweep by the key in its description.
"""

import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stdout, suppress
from typing import Any

from isosweep import _compat, private_names
from isosweep.script.wandb_init import reason_of
from isosweep.tracking.wandb_client import why_offline

_CONTACT_SECONDS = 8
_POLL_SECONDS = 3
REPLY_SECONDS = 120
_SWEEPS_QUERY = """
query GetSweeps($project: String!, $entity: String!, $cursor: String) {
  project(name: $project, entityName: $entity) {
    sweeps(after: $cursor, first: 200) {
      pageInfo { endCursor hasNextPage }
      edges { node { name description } }
    }
  }
}
"""


class _ReplyLost(BaseException):
    """The sweep may have been made. This is no `Exception`, so that the client does not catch it and try again."""


def _handle(request: dict[str, Any]) -> dict[str, Any]:
    """Find or create the sweep that `wandb_sweep.create` asks for, and add the prior runs to it."""
    if reason := why_offline():
        return {"offline": reason}
    _compat.delay_wandb_retries(3 * REPLY_SECONDS)  # By then this process has given up.
    if problem := private_names.WANDB_SWEEPS.problem():
        return {"unsupported": problem}
    import wandb

    _compat.wrap_wandb_graphql(_sending_changes_once)
    api = wandb.Api(timeout=_CONTACT_SECONDS)
    entity: Any = request["entity"] or api.settings["entity"] or api.default_entity
    project = request["project"]
    sweep_id = request["sweep_id"]
    if sweep_id is None and request["may_exist"]:
        sweep_id = _find(api, request["key_line"], entity, project)
    if sweep_id is None:
        sweep_id = _create_and_poll(api, request, entity, project)
        entity = os.environ.get("WANDB_ENTITY") or entity  # The client sets these to where the server put the sweep.
        project = os.environ.get("WANDB_PROJECT") or project
    elif request["prior_runs"] and private_names.WANDB_EARLY_RUNS.problem() is None:
        _compat.add_runs_to_wandb_sweep(api, sweep_id, request["prior_runs"], entity, project)
    url = f"{wandb.setup().settings.app_url}/{entity}/{project}/sweeps/{sweep_id}"
    return {"sweep": {"sweep_id": sweep_id, "url": url, "entity": entity, "project": project}}


def _sending_changes_once(send: Callable[..., Any]) -> Callable[..., Any]:
    """Make the client wait long for the reply to a change, and send the change again only if the server refused it."""

    def send_once(service: Any, query: str, *args: Any, **kwargs: Any) -> Any:
        if "upsertSweep" not in query:
            return send(service, query, *args, **kwargs)
        kwargs["timeout"] = REPLY_SECONDS
        try:
            return send(service, query, *args, **kwargs)
        except Exception as error:
            status = getattr(getattr(error, "response", None), "http_status", 0)
            was_refused = status == 200 or (400 <= status < 500 and status != 408)
            if was_refused:
                raise
            raise _ReplyLost(str(error)) from None

    return send_once


def _find(api: Any, key_line: str, entity: str, project: str) -> str | None:
    """Return the id of the project's sweep that has that line in its description. The client's own list is slower."""
    cursor = None
    while True:
        reply = _compat.wandb_graphql(api, _SWEEPS_QUERY, {"entity": entity, "project": project, "cursor": cursor})
        if not reply.get("project"):
            return None
        page = reply["project"]["sweeps"]
        for edge in page["edges"]:
            if key_line in (edge["node"]["description"] or ""):
                return str(edge["node"]["name"])
        if not page["pageInfo"]["hasNextPage"]:
            return None
        cursor = page["pageInfo"]["endCursor"]


def _create_and_poll(api: Any, request: dict[str, Any], entity: str, project: str) -> str:
    """Create the sweep, and return its id from the reply or from the project's list, whichever has it first."""
    reply = ThreadPoolExecutor(1).submit(_create, request["config"], request["prior_runs"], entity, project)
    while not wait([reply], _POLL_SECONDS).done:
        with suppress(Exception):  # The reply may still come.
            if sweep_id := _find(api, request["key_line"], entity, project):
                return sweep_id
    return reply.result()


def _create(config: dict[str, Any], prior_runs: list[str], entity: str, project: str) -> str:
    import wandb

    try:
        return wandb.sweep(config, entity=entity, project=project, prior_runs=prior_runs)
    except Exception:  # It was refused, and a server may not know the method "custom".
        plain_config = {**config, "method": "random"}
        del plain_config["controller"]
        return wandb.sweep(plain_config, entity=entity, project=project, prior_runs=prior_runs)


if __name__ == "__main__":
    try:
        with redirect_stdout(sys.stderr):
            result = _handle(json.load(sys.stdin))
    except (Exception, _ReplyLost) as failure:  # The client has errors of many kinds.
        result = {"error": reason_of(failure)}
    print(json.dumps(result), flush=True)
    os._exit(0)  # A thread may still be waiting for a reply that was lost.
