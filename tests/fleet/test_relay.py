import socket
import threading
import time
from contextlib import contextmanager

import pytest

from fedmocha.fleet.relay import Relay

pytestmark = pytest.mark.skipif(not hasattr(socket, "MSG_NOSIGNAL"), reason="needs Linux")


@contextmanager
def wire(delay, loss):
    (near, inner), (far, outer) = (socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(2))
    relay = Relay(inner.fileno(), outer.fileno(), delay, loss)
    thread = threading.Thread(target=relay.run, daemon=True)
    thread.start()
    with near, inner, far, outer:
        near.settimeout(60)
        far.settimeout(60)
        yield near, far
        near.shutdown(socket.SHUT_RDWR)
        thread.join()


def test_frames_arrive_whole_in_order_and_never_early_both_ways():
    frames = [bytes([number]) * (1 + 75 * number) for number in range(21)]
    with wire(0.05, 0) as ends:
        for sender, receiver in (ends, ends[::-1]):
            start = time.monotonic()
            for frame in frames:
                sender.send(frame)
            first = receiver.recv(4096)
            assert time.monotonic() - start >= 0.05
            assert [first, *(receiver.recv(4096) for _ in frames[1:])] == frames


def test_frames_are_lost_at_the_given_rate():
    with wire(0, 0.3) as (near, far):
        # Of a hundred closing frames, one at least gets through.
        frames = [b"data"] * 4000 + [b"end"] * 100
        sender = threading.Thread(target=lambda: [near.send(frame) for frame in frames])
        sender.start()
        arrived = len(list(iter(lambda: far.recv(16), b"end")))
        sender.join()
    assert arrived == pytest.approx(2800, abs=200)  # Seven standard deviations.
