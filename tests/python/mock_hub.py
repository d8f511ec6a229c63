"""A local server that answers as the Hugging Face hub does, for one dataset."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextlib.contextmanager
def serving(name, files):
    """Gives the server's address. `files` maps paths to bytes, and may change meanwhile."""

    def listing():
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            commit = hashlib.sha1(json.dumps(listing()).encode()).hexdigest()
            api, body, error = f"/api/datasets/{name}", None, "EntryNotFound"
            if path.startswith(f"/datasets/{name}/resolve/"):
                body = files.get(path.split("/resolve/")[1].partition("/")[2])
            elif path.startswith(f"{api}/tree/"):
                if "/" not in path.removeprefix(f"{api}/tree/"):
                    body = json.dumps(listing()).encode()
            elif path.startswith(f"{api}/paths-info/"):
                asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
                body = json.dumps([file for file in listing() if file["path"] in asked]).encode()
            elif path == api or path.startswith(f"{api}/revision/"):
                body = json.dumps({"id": name, "sha": commit}).encode()
            else:
                error = "RepoNotFound"
            self.send_response(404 if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body or b"")

        do_HEAD = do_POST = do_GET

        def log_message(self, *_arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
