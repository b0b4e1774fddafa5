"""As much of wandb's server as the real client needs to start, resume and finish a run."""

import gzip
import json
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        request = json.loads(body)
        if not self.path.endswith("file_stream"):
            self.answer({"data": self.graphql(request["query"], request.get("variables") or {})})
        elif self.server.takes_history:
            self.store(self.path.split("/")[-2], request)
            self.answer({})
        else:
            self.send_error(503)

    def store(self, run, request):
        if chunk := (request.get("files") or {}).get("wandb-history.jsonl"):
            self.server.histories[run][chunk["offset"] :] = chunk["content"]

    def graphql(self, query, variables):
        name = variables.get("name")
        if "upsertBucket" in query:
            project = {"name": "p", "entity": {"name": "e"}}
            run = name or variables["id"]
            self.server.histories.setdefault(run, [])
            return {"upsertBucket": {"bucket": {"id": run, "name": run, "project": project}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "RunResumeStatus" in query and name in self.server.histories:
            lines = self.server.histories[name]
            bucket = {
                "id": name,
                "name": name,
                "historyLineCount": len(lines),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps(lines[-1:]),
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"bucket": bucket}}
        return {"viewer": {"id": "v", "entity": "e", "username": "e"}} if "viewer" in query else {}

    def answer(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def wandb_server():
    """`histories` has each run's lines. Without `takes_history`, every upload is put off."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.histories = defaultdict(list)
        server.takes_history = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
