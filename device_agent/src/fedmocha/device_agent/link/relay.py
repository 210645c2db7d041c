"""gRPC in a helper process, for a device inside a program that may fork.

Once gRPC's asyncio API has run in a process, the children that it forks crash, and cannot start
gRPC afresh. So the program never starts it. It hands the helper one socket for each call, and ends
the call by closing that. The helper ends with the program.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from multiprocessing.spawn import get_executable
from typing import Any
from weakref import WeakSet

import grpc

from fedmocha.core import forks
from fedmocha.core.errors import FedmochaError
from fedmocha.protos.channel import open_device_channel
from fedmocha.protos.invite import Invite

_LENGTH_BYTES = 8
_SCRIPT = f"from {__name__} import _main; _main()"
_wanted = sys.platform != "win32"


def do_without_relay() -> None:
    """For a process that is ours alone, and never forks."""
    global _wanted
    _wanted = False


def open_channel(invite: Invite) -> AbstractAsyncContextManager[Any]:
    """A channel for one call."""
    return _relayed(invite) if _wanted else open_device_channel(invite)


class _Pipe:
    """Objects to and from the other process."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def post(self, item: object) -> None:
        data = pickle.dumps(item)
        self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def send(self, item: object) -> None:
        self.post(item)
        await self._writer.drain()

    async def receive(self) -> Any:
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(length))
        except asyncio.IncompleteReadError:
            raise ConnectionError("the helper process for the connection has ended") from None


@asynccontextmanager
async def _pipe(end: socket.socket) -> AsyncIterator[_Pipe]:
    reader, writer = await asyncio.open_connection(sock=end)
    try:
        yield _Pipe(reader, writer)
    finally:
        writer.transport.abort()


class _Channel:
    """As much of gRPC's channel, and of its one call, as a device uses."""

    def __init__(self, pipe: _Pipe, invite: Invite) -> None:
        self._pipe, self._invite = pipe, invite

    def stream_stream(self, method: str) -> Callable[..., "_Channel"]:
        def call(metadata: object) -> _Channel:
            self._pipe.post((self._invite, method, metadata))
            return self

        return call

    async def initial_metadata(self) -> Any:
        return await self._pipe.receive()

    async def read(self) -> Any:
        if isinstance(item := await self._pipe.receive(), tuple):
            code, details = item
            raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
        return grpc.aio.EOF if item is None else item

    async def write(self, frame: bytes) -> None:
        with suppress(ConnectionError):  # The reader learns why.
            await self._pipe.send(frame)

    def cancel(self) -> None:
        """The call ends with the channel."""


class _Helper(forks.Watcher):
    """The program's side of the helper, which is started when there is none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self._sockets: WeakSet[socket.socket] = WeakSet()

    def after_fork(self) -> None:
        """A child's copies would keep the parent's calls open."""
        for each in list(self._sockets):
            each.close()
        self._control = None

    def connect(self) -> socket.socket:
        if sys.platform == "win32":
            raise NotImplementedError
        forks.watch(self)
        with self._lock:
            self._control = self._control or self._start()
            near, far = socket.socketpair()
            self._sockets.add(near)
            with far, suppress(OSError):
                socket.send_fds(self._control, [b"."], [far.fileno()])
                if self._control.recv(1):
                    return near
            near.close()
            self._control.close()
            self._control = None
            raise ConnectionError("the helper process for the connection has ended")

    def _start(self) -> socket.socket:
        near, far = socket.socketpair()
        near.setblocking(True)
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        python = os.fsdecode(get_executable())
        try:
            subprocess.run(
                [python, "-P", "-c", _SCRIPT],
                stdin=far.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": path},
                start_new_session=True,  # Ctrl-C is the program's to act on.
                check=True,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            near.close()
            said = getattr(error, "stderr", b"").decode(errors="replace").splitlines() or [error]
            raise FedmochaError(
                f"cannot start {python} for the connection ({said[-1]}): if that is not Python, "
                "name it with `multiprocessing.set_executable`"
            ) from error
        finally:
            far.close()
        self._sockets.add(near)
        return near


_helper = _Helper()


@asynccontextmanager
async def _relayed(invite: Invite) -> AsyncIterator[_Channel]:
    connecting = asyncio.get_running_loop().run_in_executor(None, _helper.connect)
    try:
        end = await asyncio.shield(connecting)
    except asyncio.CancelledError:
        connecting.add_done_callback(_discard)
        raise
    async with _pipe(end) as pipe:
        yield _Channel(pipe, invite)


def _discard(connecting: asyncio.Future[socket.socket]) -> None:
    if not connecting.exception():
        connecting.result().close()


def _main() -> None:
    if sys.platform == "win32":
        raise NotImplementedError
    # It is no child of the program, which may wait for all of its own.
    if os.fork() == 0:
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        os.chdir("/")
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        control = socket.socket(fileno=sys.stdin.fileno())
        control.setblocking(True)
        calls = set()
        with suppress(OSError):
            while ends := socket.recv_fds(control, 1, 1)[1]:
                call = asyncio.run_coroutine_threadsafe(_carry(socket.socket(fileno=ends[0])), loop)
                calls.add(call)
                call.add_done_callback(calls.discard)
                control.send(b".")
    os._exit(0)


async def _carry(end: socket.socket) -> None:
    """One call, until the program closes its end."""
    async with _pipe(end) as pipe:
        invite, method, metadata = await pipe.receive()
        async with open_device_channel(invite) as channel, asyncio.TaskGroup() as tasks:
            call: Any = channel.stream_stream(method)(metadata=metadata)
            tasks.create_task(_pass_down(call, pipe))
            while True:
                frame = await pipe.receive()
                with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                    await call.write(frame)


async def _pass_down(call: Any, pipe: _Pipe) -> None:
    await pipe.send(dict(tuple(await call.initial_metadata())))
    try:
        while (frame := await call.read()) is not grpc.aio.EOF:
            await pipe.send(frame)
        await pipe.send(None)
    except grpc.aio.AioRpcError as error:
        await pipe.send((error.code(), error.details()))
