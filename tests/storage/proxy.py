"""Stands before a test's own bucket server, to see its requests and to spoil some."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

PAGE = 100
_FRAMING = ("content-length", "transfer-encoding", "connection", "expect")


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


def refusal(status, code="Refused", **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()


class Proxy:
    """`interfere` may answer a request in the server's place: a status, headers and a body."""

    def __init__(self, upstream):
        self._upstream, self._lock = urlsplit(upstream).netloc, threading.Lock()
        self.requests, self.interfere = [], lambda request: None

    def answer(self, request):
        self.requests.append(request)
        return self.interfere(request) or self.forward(request)

    def forward(self, request):
        """Google's emulator has neither conditions nor pages, so they are added as documented."""
        query = request.query
        if (wanted := query.get("ifGenerationMatch")) is not None:
            name = json.loads(request.body.split(b"\r\n\r\n")[1].split(b"\r\n")[0])["name"]
            lookup = Request("GET", f"/storage/v1/b/bucket/o/{quote(name, '')}", {}, b"")
            with self._lock:
                status, _, body = self._send(lookup)
                held = json.loads(body)["generation"] if status == 200 else "0"
                return self._send(request) if held == wanted else refusal(412)
        status, headers, body = self._send(request)
        if request.target.startswith("/storage/v1/b/bucket/o?"):
            listing, start = json.loads(body), int(query.get("pageToken", 0))
            if start + PAGE < len(listing["items"]):
                listing["nextPageToken"] = str(start + PAGE)
            body = json.dumps(listing | {"items": listing["items"][start : start + PAGE]}).encode()
        return status, headers, body

    def _send(self, request):
        connection = HTTPConnection(self._upstream)
        headers = {k: v for k, v in request.headers.items() if k != "expect"}
        connection.request(request.method, request.target, request.body, headers)
        response = connection.getresponse()
        dropped = _FRAMING[request.method == "HEAD" :]
        kept = {k: v for k, v in response.getheaders() if k.lower() not in dropped}
        return response.status, kept, response.read()


@contextmanager
def serving(answer):
    """The address of a server on which `answer` gets each request."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            status, headers, body = answer(Request(self.command, self.path, headers, body))
            self.send_response_only(status)
            for name, value in (
                {"Content-Length": len(body), "Connection": "close"} | headers
            ).items():
                self.send_header(name, value)
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
