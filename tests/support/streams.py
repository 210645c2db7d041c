"""Either end of a `Train` call, played by hand."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import grpc

from fedmocha.coordinator.serve.server import credentials
from fedmocha.protocol.messages import PROTOCOL_VERSION, Hello
from fedmocha.protos import channel as wire
from fedmocha.protos.address import Address
from fedmocha.protos.codec import PING, decode_downlink, encode
from support.processes import PATIENCE

ADMISSION = [(wire.ADMITTED_HEADER, str(PROTOCOL_VERSION))]


class HandDevice:
    """Opens a stream with whatever headers it is told to, and sends whatever it is given."""

    def __init__(self, invite, name, secret, protocol=PROTOCOL_VERSION):
        self.name = name
        self._frames = queue.SimpleQueue()
        self._channel = wire.open_channel(replace(invite, secret=secret))
        headers = [(wire.NAME_HEADER, name.encode()), (wire.INVITE_HEADER, invite.secret)]
        if protocol is not None:
            headers.append((wire.PROTOCOL_HEADER, str(protocol)))
        self.call = self._channel.stream_stream(wire.TRAIN_METHOD)(
            iter(self._frames.get, None), metadata=headers, timeout=PATIENCE
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._frames.put(None)
        self._channel.close()

    @property
    def admitted(self):
        return wire.ADMITTED_HEADER in dict(self.call.initial_metadata() or ())

    def send(self, message):
        self._frames.put(message if isinstance(message, bytes) else encode(message))

    def receive(self):
        frame = next(self.call)
        return frame if frame == PING else decode_downlink(frame)

    def greet(self):
        """Join as a device that is held back, which needs no rows. Returns the answer."""
        self.send(Hello(self.name, 1, True))
        return self.receive()

    def hang_up(self):
        self._frames.put(None)

    def ending(self):
        """Read on until the coordinator ends the call. Returns its status code and its reason."""
        try:
            for _ in self.call:
                pass
        except grpc.RpcError:
            pass
        return self.call.code(), self.call.details()


@contextmanager
def hand_coordinator(train, identity=None):
    """Serves `train(frames, context)` on a free port of loopback, and yields the address."""
    server = grpc.server(ThreadPoolExecutor(4))
    _, service, method = wire.TRAIN_METHOD.split("/")
    handlers = {method: grpc.stream_stream_rpc_method_handler(train)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    if identity is None:
        port = server.add_insecure_port("127.0.0.1:0")
    else:
        port = server.add_secure_port("127.0.0.1:0", credentials(identity))
    server.start()
    try:
        yield Address("127.0.0.1", port)
    finally:
        server.stop(None).wait()
