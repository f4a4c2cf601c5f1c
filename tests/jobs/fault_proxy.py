"""Stands between a client and a real S3 server, and fails the requests that it is told to."""

import http.client
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Refused by the test</Message></Error>"
_ANSWERS = {
    "refuse": (403, _REFUSAL),
    "refuse under 200": (200, _REFUSAL),  # as S3 does when an upload fails at its very end
    "swallow": (200, b""),
}


class FaultProxy(ThreadingHTTPServer):
    """`fault(kind, key)` gives a key of `_ANSWERS`, or nothing to let the request through."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda kind, key: None
        self.seen = []


@contextmanager
def fault_proxy(upstream):
    with FaultProxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        request, body = self._describe(), self._body()
        self.server.seen.append(request)
        if fault := self.server.fault(*request):
            status, answer = _ANSWERS[fault]
            headers = [("Content-Length", len(answer)), ("ETag", '"0"')]
        else:
            with closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                # The Host header stays, since it is signed.
                sent = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
                upstream.request(self.command, self.path, body, sent)
                response = upstream.getresponse()
                status, answer = response.status, response.read()
            headers = [(k, v) for k, v in response.getheaders() if k != "Transfer-Encoding"]
            if response.getheader("Content-Length") is None:
                headers.append(("Content-Length", len(answer)))
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        with suppress(BrokenPipeError):  # a client need not read a refusal
            self.wfile.write(b"" if self.command == "HEAD" else answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass

    def _describe(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        if "prefix" in query:
            return "list", query["prefix"][0]
        kind = "begin" if "uploads" in query else self.command.lower()
        if "uploadId" in query:
            kind = {"put": "part", "post": "complete", "delete": "abort"}[kind]
        return kind, unquote(url.path[1:]).partition("/")[2]

    def _body(self):
        """As it came, chunks and all."""
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        pieces, size = [], None
        while size != 0:
            pieces.append(self.rfile.readline())
            size = int(pieces[-1], 16)
            pieces.append(self.rfile.read(size + 2))
        return b"".join(pieces)
