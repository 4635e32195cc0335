"""A TCP relay on loopback that keeps every byte, in both directions."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def tapped(port):
    """Yield the port that leads to this one, and the traffic."""
    traffic = bytearray()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                other = {self.request: far, far: self.request}
                while data := (end := select.select(other, [], [])[0][0]).recv(2**16):
                    traffic.extend(data)
                    other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1], traffic
        finally:
            server.shutdown()
