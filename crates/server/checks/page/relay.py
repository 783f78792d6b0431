"""A proxy between the browser and the server, through which a test sees requests and paces replies.

It serves the page under a path prefix. Its port gives each test an origin, and so a storage, of its own.
"""

import contextlib
import http.client
import json
import threading
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

PREFIX = "/proxied"
CHAT = "/v1/chat/completions"
# The browser's own errors in the page, and whatever the content security policy has had to stop.
WATCH_FAULTS = b"""window.faults = [];
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"])
  addEventListener(type, (event) => faults.push(`${event.message ?? event.reason ?? event.blockedURI}`));
"""


class Relay(ThreadingHTTPServer):
    # A browser opens several connections at once.
    request_queue_size = 64

    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream = upstream
        self.paths: list[str] = []
        self.chats: list[dict[str, Any]] = []
        # Runs in the page before the page's own scripts.
        self.prelude = ""
        self.canned: dict[str, tuple[int, bytes]] = {}
        self.held_text: bytes | None = None
        self.change = threading.Condition()

    def answer_once(self, path: str, status: int, body: dict[str, Any] | str) -> None:
        """Answers the next request for a path in the server's place."""
        self.canned[path] = status, (body if isinstance(body, str) else json.dumps(body)).encode()

    def hold_at(self, text: str | None) -> None:
        """Pauses a reply before the event that has this text, or before its headers if the text is empty."""
        with self.change:
            self.held_text = None if text is None else text.encode()
            self.change.notify_all()

    def release(self) -> None:
        self.hold_at(None)

    def wait_unless_free(self, event: bytes) -> None:
        with self.change:
            self.change.wait_for(lambda: self.held_text is None or self.held_text not in event)


class Handler(BaseHTTPRequestHandler):
    server: Relay

    def do_GET(self) -> None:
        # The browser hangs up when the user stops a reply, and so does the server when it is killed.
        with contextlib.suppress(ConnectionError, http.client.HTTPException):
            self.forward()

    do_POST = do_GET

    def forward(self) -> None:
        self.server.paths.append(self.path)
        path = self.path.removeprefix(PREFIX)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if path == CHAT:
            self.server.chats.append(json.loads(body))
            self.server.wait_unless_free(b"")
        if canned := self.server.canned.pop(path, None):
            self.send_response(canned[0])
            self.end_headers()
            self.wfile.write(canned[1])
            return

        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.server.upstream).netloc)) as server:
            server.request(self.command, path, body or None, dict(self.headers))
            response = server.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                # The body ends when the connection does.
                if name.lower() not in ("content-length", "transfer-encoding", "connection", "etag"):
                    self.send_header(name, value)
            self.end_headers()
            # It is the first of the page's modules to run.
            if path.endswith("/dom.js"):
                self.wfile.write(WATCH_FAULTS + self.server.prelude.encode())
            if path != CHAT or response.status != 200:
                self.wfile.write(response.read())
                return
            for event in response if self.server.held_text is None else line_by_line(response):
                self.server.wait_unless_free(event)
                self.wfile.write(event)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would bury the tests' results."""


def line_by_line(events: Iterable[bytes]) -> Iterator[bytes]:
    """Cuts a reply into an event for each line, so that where it pauses does not depend on its tokens."""
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events if event.startswith(b"data: {")]
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    lines = [
        {"choices": [{"delta": {name: line}}]}
        for name in ["reasoning_content", "content"]
        for line in "".join(delta.pop(name, "") for delta in deltas).splitlines(keepends=True)
    ]
    for chunk in [*lines, *chunks]:
        yield f"data: {json.dumps(chunk)}\n\n".encode()
    yield b"data: [DONE]\n\n"


@contextlib.contextmanager
def relay_to(upstream: str) -> Iterator[Relay]:
    with Relay(upstream) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield relay
        finally:
            relay.release()
            relay.shutdown()
