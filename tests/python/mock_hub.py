"""A local server that answers as the Hugging Face hub does, for one dataset or model."""

import base64
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextlib.contextmanager
def serving(name, files, kind="datasets", refuse=lambda path: None, state=None):
    """Gives the server's address. `files` maps paths to bytes, and may change meanwhile.

    `refuse` may give a status and an error's code for a request's path. With a `state`, it takes
    uploads that bring its "token", and keeps there whether it is "private", and its "commits".
    """
    own = f"/{name}" if kind == "models" else f"/{kind}/{name}"

    def listing():
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]

    def take(path, sent, url):
        if path == "/api/repos/create":
            asked, existed = json.loads(sent), "private" in state
            if name not in (f"{asked['organization']}/{asked['name']}", f"me/{asked['name']}"):
                return 403, {}
            state.setdefault("private", asked.get("visibility") == "private")
            return 409 if existed else 200, {"url": url}
        if path == f"/api/models/{name}/preupload/main":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [file | mode for file in json.loads(sent)["files"]]}
        if path != f"/api/models/{name}/commit/main":
            return 200 if path == "/api/validate-yaml" else 404, {}
        for line in map(json.loads, sent.splitlines()):
            if line["key"] == "header":
                state.setdefault("commits", []).append(line["value"]["summary"])
            elif line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            else:
                del files[line["value"]["path"]]
        return 200, {"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            commit = hashlib.sha1(json.dumps(listing()).encode()).hexdigest()
            api, body, error = f"/api/{kind}/{name}", None, "EntryNotFound"
            if state and self.command == "POST" and "/paths-info/" not in path:
                self.write(path)
                return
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
                about = {"id": name, "sha": commit, "private": (state or {}).get("private")}
                body = json.dumps(about | {"siblings": siblings}).encode()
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

        def write(self, path):
            sent = self.rfile.read(int(self.headers["Content-Length"]))
            status, answer = (refuse(path) or (200,))[0], {}
            if self.headers["Authorization"] != f"Bearer {state['token']}":
                status = 401
            if status == 200:
                status, answer = take(path, sent, f"http://{self.headers['Host']}/{name}")
            self.send_response(status)
            self.send_header("Content-Length", str(len(body := json.dumps(answer).encode())))
            self.end_headers()
            self.wfile.write(body)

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
def serving_model(
    monkeypatch, cache, name, files, refuse=lambda path: None, kind="models", state=None
):
    """Points the client of this process at the server, with an empty cache."""
    from huggingface_hub import constants, hf_api

    with serving(name, files, kind, refuse, state) as address:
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
