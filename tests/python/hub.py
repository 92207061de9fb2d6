# SPDX-License-Identifier: Apache-2.0
"""A Hugging Face hub on the loopback interface, which serves folders."""

from __future__ import annotations

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        found = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if hub.down:
            return self.reply(503)
        if not found or found[1] not in hub.models:
            return self.reply(404, X_Error_Code="RepoNotFound")
        model, revision = hub.models[found[1]], unquote(found[2] or "main")
        if revision not in model:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        folder, commit = model[revision], hub.commit(found[1], revision)
        if found.re is _INFO:
            files = [str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()]
            info = {"id": found[1], "sha": commit, "private": False, "gated": found[1] in hub.gated}
            info["siblings"] = [{"rfilename": file} for file in files]
            return self.reply(200, json.dumps(info).encode())
        if not (folder / unquote(found[3])).is_file():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        data = (folder / unquote(found[3])).read_bytes()
        if self.command == "GET":
            hub.downloads.append(unquote(found[3]))
        return self.reply(200, data, ETag=hashlib.sha1(data).hexdigest(), X_Repo_Commit=commit)

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    """Make it before huggingface_hub is imported, which reads the hub's address only then."""

    def __init__(self, home: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reset()
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            del os.environ[name]
        os.environ.update(
            HF_ENDPOINT=f"http://127.0.0.1:{self.server_port}",
            HF_HOME=home,
            HF_HUB_DISABLE_PROGRESS_BARS="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_DISABLE_XET="1",
            no_proxy="127.0.0.1",
        )
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self) -> None:
        self.models: dict[str, dict[str, Path]] = {}
        self.gated: set[str] = set()
        self.requests: list[str] = []
        self.downloads: list[str] = []
        self.down = False

    def publish(self, name: str, folder: Path, revision: str = "main") -> None:
        self.models.setdefault(name, {})[revision] = folder
        self.models[name][self.commit(name, revision)] = folder

    def commit(self, name: str, revision: str = "main") -> str:
        return hashlib.sha1(bytes(self.models[name][revision])).hexdigest()
