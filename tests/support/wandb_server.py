"""A loopback server that speaks enough of W&B's protocol for the real client. It shows what the client sends."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PROJECT = {"id": "1", "name": "isosweep", "entity": {"id": "1", "name": "team"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            answer = self.server.answer(self.path, gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        text = json.dumps(answer).encode()
        self.send_response(401 if self.server.refusing else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_GET = do_POST

    def log_message(self, *arguments):
        pass


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock, self.refusing = threading.Lock(), False
        self.sweeps, self.runs = {}, defaultdict(dict)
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
        self.shutdown()
        self.server_close()

    def config(self, run):
        return {name: item["value"] for name, item in json.loads(self.runs[run]["config"]).items()}

    def history(self, run):
        return [json.loads(line) for _, line in sorted(self._streams[run, "wandb-history.jsonl"].items())]

    def summary(self, run):
        return json.loads(max(self._streams[run, "wandb-summary.json"].items())[1])

    def answer(self, path, body):
        if self.refusing:
            return {"errors": [{"message": "permission denied"}]}
        if path == "/graphql":
            request = json.loads(body)
            return {"data": self._graphql(re.search(r"(?:query|mutation) (\w+)|$", request["query"])[1], request)}
        if path.endswith("/file_stream"):
            run, request = path.split("/")[-2], json.loads(body)
            for file, chunk in request.get("files", {}).items():
                self._streams[run, file].update(enumerate(chunk["content"], chunk["offset"]))
            if "exitcode" in request:
                self.runs[run]["exitcode"] = request["exitcode"]
        return {}

    def _graphql(self, operation, request):
        given = {name: value for name, value in (request.get("variables") or {}).items() if value is not None}
        match operation:
            case "Viewer" | "GetDefaultEntity":
                return {"viewer": {"id": "1", "entity": "team", "username": "u", "flags": "{}", "teams": {"edges": []}}}
            case "UpsertSweep":
                name = given.get("id", f"sweep{len(self.sweeps)}")
                blank = {"id": name, "name": name, "state": "PENDING", "project": _PROJECT, "runs": {"edges": []}}
                self.sweeps.setdefault(name, blank).update({k: given[k] for k in ("config", "state") if k in given})
                return {"upsertSweep": {"sweep": self.sweeps[name], "configValidationWarnings": []}}
            case "SweepWithRuns":
                return {"project": {"sweep": self.sweeps[given["sweep"]]}}
            case "RunResumeStatus":
                return {"model": {**_PROJECT, "bucket": None}}
            case "UpsertBucket":
                run = self.runs[given["name"]]
                run.update(given)
                shown = {"id": run["name"], "displayName": run.get("displayName"), "sweepName": run.get("sweep")}
                return {"upsertBucket": {"bucket": {**shown, "name": run["name"], "project": _PROJECT}}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        return {}
