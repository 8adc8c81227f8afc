"""A proxy between the operator and the lab's own API server, through which tests inject faults."""

import http.client
import json
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from hack.lab.control_plane import ControlPlane


class Request(NamedTuple):
    method: str
    path: str
    token: str
    body: bytes

    @property
    def watch(self) -> bool:
        return "watch=1" in self.path


@dataclass
class Fault:
    status: int = 0  # answered in the server's place
    retry_after: int = 0
    delay: float = 0
    lose_reply: bool = False  # the server acts, and the client never hears


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, plane: ControlPlane) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.tls = plane.port, ssl.create_default_context(cafile=plane.certificate)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.rule: Callable[[Request], Fault | None] = lambda request: None
        self.requests: list[Request] = []
        self.watches: set[_Handler] = set()
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def silence_watches(self) -> None:
        """Those that are open stay open, and never carry another byte."""
        for handler in list(self.watches):
            handler.silent = True

    def end_watches(self, last_bytes: bytes = b"") -> None:
        for handler in list(self.watches):
            handler.end(last_bytes)

    def close(self) -> None:
        self.closed.set()
        self.end_watches()
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """Broken connections are the point."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy
    silent = False

    def log_message(self, format: str, *args: object) -> None:
        pass

    def setup(self) -> None:
        super().setup()
        self._upstream = http.client.HTTPSConnection("127.0.0.1", self.server.port, context=self.server.tls)

    def finish(self) -> None:
        self._upstream.close()
        super().finish()

    def _reply(self, status: int, body: bytes, **headers: object) -> None:
        self.send_response(status)
        for name, value in {"Content_Type": "application/json", "Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def _chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def end(self, last_bytes: bytes) -> None:
        self.silent = True
        try:
            if last_bytes:
                self._chunk(last_bytes)
            self.connection.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass

    def _stream(self, response: http.client.HTTPResponse) -> None:
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.server.watches.add(self)
        try:
            while line := response.readline():
                if not self.silent:
                    self._chunk(line)
            if self.silent:
                self.server.closed.wait()
            self._chunk(b"")
        finally:
            self.server.watches.discard(self)

    def _forward(self) -> None:
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:
            # The client has given it up, and the API server would act on none of it.
            return self.end(b"")
        request = Request(self.command, self.path, self.headers.get("Authorization", ""), body)
        self.server.requests.append(request)
        fault = self.server.rule(request) or Fault()
        self.server.closed.wait(fault.delay)
        if fault.status:
            refusal = json.dumps(
                {"kind": "Status", "code": fault.status, "message": f"injected {fault.status}"}
            ).encode()
            return self._reply(
                fault.status, refusal, **({"Retry_After": fault.retry_after} if fault.retry_after else {})
            )
        self._upstream.request(self.command, self.path, body, dict(self.headers))
        response = self._upstream.getresponse()
        if request.watch and response.status == 200:
            return self._stream(response)
        content = response.read()
        return self.end(b"") if fault.lose_reply else self._reply(response.status, content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _forward
