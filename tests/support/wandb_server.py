"""A loopback server that speaks enough of W&B's protocol for the real client. It shows what the client sends."""

import gzip
import json
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PROJECT = {"id": "1", "name": "isosweep", "entity": {"id": "1", "name": "team"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        status, answer = server.fault, {"errors": [{"message": server.reason}]}
        if status == "hang":
            server.closing.wait()
        if status in ("hang", "down"):
            return
        if status is None:
            time.sleep(server.seconds_per_upload * self.path.startswith("/upload"))
            with server.lock:
                server.requests += 1
                status, answer = (
                    200,
                    server.answer(self.path, gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body),
                )
            if (
                b"mutation UpsertSweep" in body
                and server.after_creating
                and not json.loads(body)["variables"].get("id")
            ):
                status = server.after_creating() or status
        text = json.dumps(answer).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    do_PUT = do_GET = do_POST

    def log_message(self, *arguments):
        pass


class WandbServer(ThreadingHTTPServer):
    """`fault` is a status for every answer, or "hang", or "down", which closes each connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.loses_rows = False  # If set, nothing that a run streams arrives, until a run is resumed.
        self.fault, self.seconds_per_upload, self.requests = None, 0, 0
        self.reason = "not now"
        self.after_creating = None
        """Called when a sweep has been made and the reply is still to be sent. It may return a status for that."""
        self.sweeps, self.runs, self.uploads = {}, {}, set()
        self._streams = defaultdict(dict)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "k" * 40,
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def runs_of(self, sweep):
        """The ids of its runs, in the trials' order."""
        titles = {run.get("displayName") or "": name for name, run in self.runs.items()}
        named = {title: name for title, name in titles.items() if title.startswith(f"{sweep}-trial-")}
        return [named[f"{sweep}-trial-{number}"] for number in range(len(named))]

    def members(self, sweep_id):
        """The runs that joined the sweep as they opened, and those that it has adopted."""
        adopted = json.loads(self.sweeps[sweep_id].get("priorRunsFilters") or "{}").get("$or", [])
        joined = {name for name, run in self.runs.items() if run.get("sweep") == sweep_id}
        return joined | {each["name"] for each in adopted}

    def config(self, run):
        return {name: item["value"] for name, item in json.loads(self.runs[run]["config"]).items()}

    def history(self, run):
        return [json.loads(line) for _, line in sorted(self._streams[run, "wandb-history.jsonl"].items())]

    def summary(self, run):
        return json.loads(max(self._streams[run, "wandb-summary.json"].items(), default=(0, "{}"))[1])

    def answer(self, path, body):
        if path.startswith("/upload/"):
            self.uploads.add(path.removeprefix("/upload/"))
        if path == "/graphql":
            request = json.loads(body)
            return {"data": self._graphql(re.search(r"(?:query|mutation) (\w+)|$", request["query"])[1], request)}
        if path.endswith("/file_stream"):
            run, request = path.split("/")[-2], json.loads(body)
            for file, chunk in ({} if self.loses_rows else request.get("files", {})).items():
                self._streams[run, file].update(enumerate(chunk["content"], chunk["offset"]))
            if "exitcode" in request and run in self.runs:
                self.runs[run]["exitcode"] = request["exitcode"]
        return {}

    def _to_resume(self, run):
        if run not in self.runs:
            return None
        self.loses_rows = False
        rows = self.history(run)
        return {
            **{key: self.runs[run].get(key) for key in ("name", "displayName", "config", "tags")},
            "id": run,
            "historyLineCount": len(rows),
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsLineCount": len(self._streams[run, "wandb-events.jsonl"]),
            "eventsTail": "[]",
            "logLineCount": len(self._streams[run, "output.log"]),
            "summaryMetrics": json.dumps(self.summary(run)),
            "wandbConfig": json.dumps({"t": {}}),
        }

    def _graphql(self, operation, request):
        given = {name: value for name, value in (request.get("variables") or {}).items() if value is not None}
        match operation:
            case "Viewer" | "GetDefaultEntity":
                return {"viewer": {"id": "1", "entity": "team", "username": "u", "flags": "{}", "teams": {"edges": []}}}
            case "UpsertSweep":
                name = given.get("id", f"sweep{len(self.sweeps)}")
                blank = {"id": name, "name": name, "state": "PENDING", "project": _PROJECT, "runs": {"edges": []}}
                kept = ("config", "state", "description", "priorRunsFilters")
                self.sweeps.setdefault(name, blank).update({key: given[key] for key in kept if key in given})
                return {"upsertSweep": {"sweep": self.sweeps[name], "configValidationWarnings": []}}
            case "GetSweeps":
                edges = [{"node": {"description": None, **sweep}} for sweep in self.sweeps.values()]
                return {"project": {"sweeps": {"pageInfo": {"hasNextPage": False}, "edges": edges}}}
            case "SweepWithRuns":
                return {"project": {"sweep": self.sweeps[given["sweep"]]}}
            case "RunResumeStatus":
                return {"model": {**_PROJECT, "bucket": self._to_resume(given["name"])}}
            case "UpsertBucket":
                run = self.runs.setdefault(given["name"], {})
                run.update(given, group=given.get("groupName", run.get("group")))
                shown = {"id": run["name"], "displayName": run.get("displayName"), "sweepName": run.get("sweep")}
                return {"upsertBucket": {"bucket": {**shown, "name": run["name"], "project": _PROJECT}}}
            case "CreateRunFiles":
                files = [
                    {"name": name, "uploadUrl": f"{self.url}/upload/{given['run']}/{name}"} for name in given["files"]
                ]
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        return {}
