"""Links that can be slowed, silenced and cut: one on loopback, and one between namespaces."""

import asyncio
import base64
import os
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_RELAY = (
    "import sys; from fedmocha.fleet.relay import Relay; "
    "Relay(*map(int, sys.argv[1:3]), *map(float, sys.argv[3:])).run()"
)


class Forwarder:
    """A port that leads to the fleet's coordinator. Give an agent `*forwarder.words`."""

    def __init__(self, fleet, delay=0.0, kbit=None):
        self.delay = delay
        """Seconds, each way."""
        self.kbit = kbit
        """A second, each way and for each connection. What cannot pass yet waits in buffers."""
        self.silent = False
        """Nothing gets through, and neither end is told."""
        self._target = fleet.operator.addresses[0]
        self._ends = set()

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(ready)])
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._done.set)
        self._thread.join()

    def cut(self):
        """Break every connection that is open."""
        self._loop.call_soon_threadsafe(self._abort)

    def _abort(self):
        for end in self._ends:
            end.transport.abort()

    async def _serve(self, ready):
        self._loop, self._done = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.words = ("--coordinator", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        ready.set()
        await self._done.wait()
        server.close()
        self._abort()

    async def _join(self, near_in, near_out):
        with suppress(OSError, asyncio.CancelledError), ExitStack() as stack:
            stack.callback(near_out.close)
            far_in, far_out = await asyncio.open_connection(*self._target)
            self._ends |= {near_out, far_out}
            stack.callback(self._ends.difference_update, (near_out, far_out))
            await asyncio.gather(self._carry(near_in, far_out), self._carry(far_in, near_out))

    async def _carry(self, source, sink):
        with suppress(OSError):
            while data := await source.read(512 if self.kbit else 2**20):
                await asyncio.sleep(self.delay + (len(data) / 125 / self.kbit if self.kbit else 0))
                while self.silent:
                    await asyncio.sleep(0.05)
                sink.write(data)
                await sink.drain()
        while self.silent:
            await asyncio.sleep(0.05)
        sink.close()


class Proxy(Forwarder):
    """An HTTP proxy on loopback, which knows the coordinator as `known` and dials nothing else."""

    def __init__(self, fleet, known, login=None):
        super().__init__(fleet)
        self.asked = []
        """The target of each CONNECT."""
        self._known = known
        self._login = login and b"Basic " + base64.b64encode(login.encode())

    @property
    def address(self):
        return self.words[1]

    async def _join(self, near_in, near_out):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            request = await near_in.readuntil(b"\r\n\r\n")
            self.asked.append(target := request.split()[1].decode())
            status = 200 if target == self._known else 503
            if self._login and self._login not in request:
                status = 407
            near_out.write(b"HTTP/1.1 %d X\r\n\r\n" % status)
            if status == 200:
                await super()._join(near_in, near_out)
        near_out.close()


class BadCable:
    """Takes the place of the cable between `two_hosts`, and works packet by packet."""

    def __init__(self, ends):
        self._ends = ends
        self._relay = None

    def set(self, delay, loss):
        """Both apply to each direction."""
        self.unplug()
        words = map(str, (*self._ends, delay, loss))
        self._relay = subprocess.Popen([sys.executable, "-c", _RELAY, *words], pass_fds=self._ends)

    def unplug(self):
        if self._relay is not None:
            self._relay.kill()
            self._relay.wait()


@contextmanager
def bad_cable(hosts):
    if not Path("/dev/net/tun").exists():
        pytest.skip("needs /dev/net/tun")
    import fcntl

    hosts[0].run("ip", "link", "delete", "eth0")
    with ExitStack() as stack:
        ends = []
        for host in hosts:
            ends.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
            stack.callback(os.close, ends[-1])
            name = host.namespace[-15:].lstrip("-")
            request = struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER)
            fcntl.ioctl(ends[-1], _TUNSETIFF, request)
            subprocess.run(["ip", "link", "set", name, "netns", host.namespace], check=True)
            host.run("ip", "address", "add", f"{host.ip}/24", "dev", name)
            host.run("ip", "link", "set", name, "up")
        cable = BadCable(ends)
        stack.callback(cable.unplug)
        yield cable
