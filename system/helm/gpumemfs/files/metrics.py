# SPDX-License-Identifier: Apache-2.0
"""Serves the mount's sys/metrics at /metrics."""

import os
import signal
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self) -> None:
        if self.path != "/metrics":
            return self.send_error(HTTPStatus.NOT_FOUND)
        try:
            text = Path(os.environ["GPUMEM_ROOT"], "sys/metrics").read_bytes()
        except OSError as error:
            return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, error.strerror)
        self.send_response_only(HTTPStatus.OK)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write(text)
        return None


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
ThreadingHTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
