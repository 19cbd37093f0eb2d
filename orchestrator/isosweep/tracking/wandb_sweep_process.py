"""The process that creates a native W&B sweep. It reads a request on standard input, and prints an answer, as JSON.

The client sends a request again when its reply is slow or lost, and each one would make a sweep. So here a request is
sent once, and a later try first looks for the sweep by the key in its description.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stdout, suppress
from typing import Any

from isosweep.script.wandb_init import reason_of
from isosweep.tracking.wandb_client import why_offline

_CONTACT_SECONDS = 8
_LOOK_EVERY_SECONDS = 3
REPLY_SECONDS = 120
_SWEEPS = """
query GetSweeps($project: String!, $entity: String!, $cursor: String) {
  project(name: $project, entityName: $entity) {
    sweeps(after: $cursor, first: 200) {
      pageInfo { endCursor hasNextPage }
      edges { node { name description } }
    }
  }
}
"""


class _MayHaveBeenMade(BaseException):
    """The reply was lost. This is no `Exception`, so that the client does not catch it and send the request again."""


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    if reason := why_offline():
        return {"offline": reason}
    # The client's retries cannot be switched off, so they are put off until this process has given up.
    for setting in ("RETRY_WAIT_MIN", "RETRY_WAIT_MAX", "TIMEOUT"):
        os.environ[f"WANDB_X_GRAPHQL_{setting}_SECONDS"] = str(3 * REPLY_SECONDS)
    import wandb

    api = wandb.Api(timeout=_CONTACT_SECONDS)
    _send_once(type(api._service_api))
    place = {"entity": request["entity"] or api.settings["entity"] or api.default_entity, "project": request["project"]}
    sweep_id = request["sweep_id"] or (_find(api, request["mark"], place) if request["may_exist"] else None)
    if sweep_id is None:
        sweep_id = _create_and_watch(api, request, place)
        place = {name: os.environ.get(f"WANDB_{name.upper()}") or given for name, given in place.items()}
    elif request["prior_runs"]:
        _adopt(api, sweep_id, request["prior_runs"], place)
    url = f"{wandb.setup().settings.app_url}/{place['entity']}/{place['project']}/sweeps/{sweep_id}"
    return {"sweep": {"sweep_id": sweep_id, "url": url, **place}}


def _send_once(service: Any) -> None:
    """Make the client wait long for the reply to a change, and send the change again only if the server refused it."""
    theirs = service.execute_graphql

    def execute_graphql(self: Any, query: str, *args: Any, **kwargs: Any) -> Any:
        if "upsertSweep" not in query:
            return theirs(self, query, *args, **kwargs)
        try:
            return theirs(self, query, *args, **{**kwargs, "timeout": REPLY_SECONDS})
        except Exception as error:
            status = getattr(getattr(error, "response", None), "http_status", 0)
            if status == 200 or (400 <= status < 500 and status != 408):
                raise
            raise _MayHaveBeenMade(str(error)) from None

    service.execute_graphql = execute_graphql


def _find(api: Any, mark: str, place: dict[str, str]) -> str | None:
    """Return the id of the project's sweep that has `mark` in its description. The client's own list is far slower."""
    cursor = None
    while project := api._service_api.execute_graphql(_SWEEPS, variables={**place, "cursor": cursor}).get("project"):
        page = project["sweeps"]
        for edge in page["edges"]:
            if mark in (edge["node"]["description"] or ""):
                return str(edge["node"]["name"])
        if not page["pageInfo"]["hasNextPage"]:
            break
        cursor = page["pageInfo"]["endCursor"]
    return None


def _create_and_watch(api: Any, request: dict[str, Any], place: dict[str, str]) -> str:
    """Create the sweep, and return its id from the reply or from the project's list, whichever has it first."""
    reply = ThreadPoolExecutor(1).submit(_create, request["config"], request["prior_runs"], place)
    while not wait([reply], _LOOK_EVERY_SECONDS).done:
        with suppress(Exception):  # the reply may still come
            if sweep_id := _find(api, request["mark"], place):
                return sweep_id
    return reply.result()


def _create(config: dict[str, Any], prior_runs: list[str], place: dict[str, str]) -> str:
    import wandb

    try:
        return wandb.sweep(config, prior_runs=prior_runs, **place)
    except Exception:  # it was refused, and a server may not know the method "custom"
        plain = {key: value for key, value in config.items() if key != "controller"} | {"method": "random"}
        return wandb.sweep(plain, prior_runs=prior_runs, **place)


def _adopt(api: Any, sweep_id: str, prior_runs: list[str], place: dict[str, str]) -> None:
    """Do what `wandb sweep --update` does, which refuses a sweep with a controller of its own."""
    from ruamel.yaml import YAML
    from wandb.apis.public.sweeps import _sweep_with_runs, _upsert_sweep

    found = _sweep_with_runs(api, sweep_id, "{}", **place)
    config = YAML(typ="safe", pure=True).load(f"%YAML 1.1\n---\n{found['config']}")
    _upsert_sweep(
        api, config, obj_id=found["id"], prior_runs=prior_runs, entity=place["entity"], project=place["project"]
    )


if __name__ == "__main__":
    try:
        with redirect_stdout(sys.stderr):
            answer = _answer(json.load(sys.stdin))
    except (Exception, _MayHaveBeenMade) as error:  # the client has errors of many kinds
        answer = {"error": reason_of(error)}
    print(json.dumps(answer), flush=True)
    os._exit(0)  # a thread may still be waiting for a reply that was lost
