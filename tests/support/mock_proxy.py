"""A mock HTTP and SOCKS5 proxy on loopback. It responds to every request itself, and opens no connection."""

import os
import threading
from contextlib import contextmanager
from socketserver import StreamRequestHandler, ThreadingTCPServer

_SOCKS_VERSION = b"\x05"


class _ProxyHandler(StreamRequestHandler):
    def handle(self):
        if self.rfile.peek(1).startswith(_SOCKS_VERSION):
            self._accept_socks_connection()
        self.server.request_lines.append(self.rfile.readline().decode().strip())
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b'HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 9\r\n\r\n"proxied"')

    def _accept_socks_connection(self):
        self.rfile.read1()
        self.wfile.write(self.server.socks_greeting)
        self.rfile.read1()
        self.wfile.write(_SOCKS_VERSION + b"\x00\x00\x01" + bytes(6))


@contextmanager
def serve_proxy():
    """Yield a server with `address` (host:port), and with `request_lines`, the first line of each HTTP request."""
    with ThreadingTCPServer(("127.0.0.1", 0), _ProxyHandler) as server:
        server.address = f"127.0.0.1:{server.server_address[1]}"
        server.request_lines = []
        server.socks_greeting = _SOCKS_VERSION + b"\x00"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def clear_proxy_variables(monkeypatch):
    """Unset the proxy variables. `no_proxy` is restored after the test, even if the code under test sets it."""
    monkeypatch.setenv("no_proxy", "")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
