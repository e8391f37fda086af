"""A stand-in for the Hugging Face Hub that serves one folder, and records what is downloaded."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

MODEL = "someone/model"
COMMIT = "c0ffee" + "0" * 34


@contextlib.contextmanager
def hub(folder, cache):
    """Yields `env`, which points a process at it, and `downloaded`, a list of file names."""
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            files = {file.name: file.read_bytes() for file in folder.iterdir()}
            if f"/{MODEL}/" not in f"{path}/":
                self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            elif "/revision/" in path and not path.endswith(("/main", COMMIT)):
                self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            elif "/resolve/" in path:
                name = path.rpartition("/")[2]
                downloaded.extend([name] if self.command == "GET" else [])
                self.answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": oid(files[name])})
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": name, "size": len(content), "oid": oid(content)}
                    for name, content in files.items()
                ]
                self.answer(200, json.dumps(tree).encode(), {})
            else:
                info = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
                self.answer(200, json.dumps(info).encode(), {})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
        }
        try:
            yield SimpleNamespace(env=env, downloaded=downloaded)
        finally:
            server.shutdown()


def oid(content):
    return hashlib.sha1(content).hexdigest()
