"""A local server that answers as the Hugging Face hub does, for one dataset or model."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextlib.contextmanager
def serving(name, files, kind="datasets", refuse=lambda path: None):
    """Gives the server's address. `files` maps paths to bytes, and may change meanwhile.

    `refuse` may give a status and an error's code for a request's path.
    """
    own = f"/{name}" if kind == "models" else f"/{kind}/{name}"

    def listing():
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            commit = hashlib.sha1(json.dumps(listing()).encode()).hexdigest()
            api, body, error = f"/api/{kind}/{name}", None, "EntryNotFound"
            if path.startswith(f"{own}/resolve/"):
                body = files.get(path.split("/resolve/")[1].partition("/")[2])
            elif path.startswith(f"{api}/tree/"):
                if "/" not in path.removeprefix(f"{api}/tree/"):
                    body = json.dumps(listing()).encode()
            elif path.startswith(f"{api}/paths-info/"):
                asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
                body = json.dumps([file for file in listing() if file["path"] in asked]).encode()
            elif path == api or path.startswith(f"{api}/revision/"):
                siblings = [{"rfilename": file} for file in files]
                body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
            else:
                error = "RepoNotFound"
            status = 404 if body is None else 200
            if refusal := refuse(path):
                body, (status, error) = None, refusal
            self.send_response(status)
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
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def serving_model(monkeypatch, cache, name, files, refuse=lambda path: None, kind="models"):
    """Points the client of this process at the server, with an empty cache."""
    from huggingface_hub import constants, hf_api

    with serving(name, files, kind, refuse) as address:
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        yield address


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
