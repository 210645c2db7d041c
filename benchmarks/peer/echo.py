"""The floor: `grpc.aio` streams that carry a model's bytes there and back, with no TLS.

Arguments: serve|answer PORT STREAMS
"""

import asyncio
import sys

import grpc

from benchmarks.peer.counting import WEIGHTS, counted

_OPTIONS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2**20)]


async def serve(address, streams):
    barrier = asyncio.Barrier(streams)

    async def echo(_, context):
        data = bytes(4 * WEIGHTS)
        while True:
            await barrier.wait()
            await context.write(data)
            data = await context.read()

    server = grpc.aio.server(options=_OPTIONS)
    handlers = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", handlers)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


async def answer(address, streams):
    replies = counted()

    async def device():
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
        async with grpc.aio.insecure_channel(address, _OPTIONS + options) as channel:
            call = channel.stream_stream("/Echo/Echo")(wait_for_ready=True)
            while True:
                await call.write(await call.read())
                replies.append(None)

    await asyncio.gather(*(device() for _ in range(streams)))


if __name__ == "__main__":
    side, port, streams = sys.argv[1:]
    asyncio.run({"serve": serve, "answer": answer}[side](f"127.0.0.1:{port}", int(streams)))
