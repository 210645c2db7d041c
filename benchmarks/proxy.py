"""A TCP proxy on loopback that gives each connection a slow link of its own, and counts bytes."""

import asyncio
import threading
import time
from contextlib import closing, contextmanager, suppress

_SEGMENT = 1448


class Proxy:
    """Carries nothing until `devices` connections are open, so that no start-up is timed."""

    def __init__(self, target, link, devices, port=0):
        self.port, self.opened_at = port, None
        self._target, self._link, self._devices = target, link, devices
        self._connected = 0
        self._deliveries = []

    def bytes_until(self, moment):
        """Both ways, with TLS and HTTP/2 but without TCP/IP headers."""
        return sum(size for at, size in self._deliveries if at <= moment)

    @contextmanager
    def running(self):
        listening = threading.Event()
        thread = threading.Thread(target=asyncio.run, args=(self._serve(listening),))
        thread.start()
        listening.wait()
        try:
            yield self
        finally:
            self._loop.call_soon_threadsafe(self._stop.set)
            thread.join()

    async def _serve(self, listening):
        self._loop = asyncio.get_running_loop()
        self._stop, self._open = asyncio.Event(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", self.port)
        self.port = server.sockets[0].getsockname()[1]
        listening.set()
        await self._stop.wait()
        server.close()

    async def _connect(self, device_reader, device_writer):
        self._connected += 1
        if self._connected == self._devices and self.opened_at is None:
            self.opened_at = time.time()
            self._open.set()
        up, down = asyncio.Queue(), asyncio.Queue()
        hearing = asyncio.create_task(self._hear(device_reader, up))
        # gRPC hangs up on a handshake that is held for 20 s, and dials again.
        hearing.add_done_callback(self._hung_up)
        with closing(device_writer), suppress(ConnectionError, asyncio.CancelledError):
            await self._open.wait()
            await asyncio.sleep(self._link.round_trip)  # TCP's own handshake.
            connected_at = time.time()
            reader, writer = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(
                self._hear(reader, down),
                self._deliver(up, writer, self._link.up, connected_at),
                self._deliver(down, device_writer, self._link.down, connected_at),
            )

    def _hung_up(self, _):
        self._connected -= 1

    async def _hear(self, reader, queue):
        with suppress(ConnectionError):
            while data := await reader.read(_SEGMENT):
                queue.put_nowait((time.time(), data))
        queue.put_nowait(None)

    async def _deliver(self, queue, writer, bits_a_second, free_at):
        with closing(writer):
            while segment := await queue.get():
                heard_at, data = segment
                free_at = max(free_at, heard_at) + 8 * len(data) / bits_a_second
                await asyncio.sleep(free_at + self._link.round_trip / 2 - time.time())
                writer.write(data)
                self._deliveries.append((time.time(), len(data)))
                await writer.drain()
