"""Measures a container from inside. Standard library only: the tests pass its text to `python -c`.

Usage: probe.py serve | cpu | link HOST DOWN_BYTES UP_BYTES
"""

import json
import socket
import socketserver
import statistics
import struct
import sys
import time

PORT = 7500
HEADER = struct.Struct("!II")


class Exchange(socketserver.StreamRequestHandler):
    """Each request says how many bytes follow it, and how many to answer with."""

    def handle(self):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while header := self.rfile.read(HEADER.size):
            coming, wanted = HEADER.unpack(header)
            self.rfile.read(coming)
            self.wfile.write(bytes(wanted))


def cpu_share(seconds=5):
    start, used = time.monotonic(), time.process_time()
    while time.monotonic() - start < seconds:
        pass
    return {"cpu": (time.process_time() - used) / (time.monotonic() - start)}


def link(host, down_bytes, up_bytes):
    with socket.create_connection((host, PORT), timeout=120) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = connection.makefile("rb")

        def exchange(up, down):
            start = time.monotonic()
            connection.sendall(HEADER.pack(up, down) + bytes(up))
            answers.read(down)
            return time.monotonic() - start

        trip = statistics.median(exchange(0, 1) for _ in range(21))
        return {
            "round_trip_ms": trip * 1000,
            "down_kbit": down_bytes / 125 / (exchange(0, down_bytes) - trip),
            "up_kbit": up_bytes / 125 / (exchange(up_bytes, 1) - trip),
        }


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve"]:
            socketserver.ThreadingTCPServer(("", PORT), Exchange).serve_forever()
        case ["cpu"]:
            print(json.dumps(cpu_share()))
        case ["link", host, down_bytes, up_bytes]:
            print(json.dumps(link(host, int(down_bytes), int(up_bytes))))
