"""What all calls share: their credential, the guard on the operator's, and errors as statuses."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import grpc

from fedmocha.coordinator.access.gate import Gate, Throttled, host_of
from fedmocha.coordinator.access.registry import Refusal
from fedmocha.core.errors import FedmochaError, InputError, PeerError
from fedmocha.protos.channel import TRAIN_METHOD

Context = grpc.aio.ServicerContext[Any, Any]
_RECHECK_SECONDS = 0.5


class NameInUse(InputError):
    pass


class OtherProtocol(FedmochaError):
    """Agents of every release keep trying after this, and so outlast an upgrade of either side."""


class Unfinished(FedmochaError):
    """A command failed part of the way. The message says what was done, and what was not."""


_CODES = (
    (Unfinished, grpc.StatusCode.ABORTED),
    (Refusal, grpc.StatusCode.UNAUTHENTICATED),
    (NameInUse, grpc.StatusCode.ALREADY_EXISTS),
    (Throttled, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (OtherProtocol, grpc.StatusCode.FAILED_PRECONDITION),
    ((InputError, PeerError), grpc.StatusCode.INVALID_ARGUMENT),
    (Exception, grpc.StatusCode.UNAVAILABLE),
)


async def abort(context: Context, error: Exception) -> NoReturn:
    await context.abort(next(code for kind, code in _CODES if isinstance(error, kind)), str(error))


@asynccontextmanager
async def aborting(context: Context, outcome: str = "", advice: str = "") -> AsyncIterator[None]:
    """End the call if the block fails. `outcome` says how far the command had got by then."""
    try:
        yield
    except FedmochaError as error:
        await abort(context, Unfinished(f"{outcome}: {error}{advice}") if outcome else error)


def bearer(metadata: Iterable[tuple[str, Any]] | None) -> str:
    scheme, _, secret = str(dict(metadata or ()).get("authorization", "")).partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


class OperatorGuard(grpc.aio.ServerInterceptor):
    """Closes every method but `Train`, which has its own check, and the health check."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method = handler_call_details.method
        secret = bearer(handler_call_details.invocation_metadata)
        if method == TRAIN_METHOD or method.startswith("/grpc.health.v1.Health/"):
            return await continuation(handler_call_details)
        if self._gate.is_operator(secret):
            handler = await continuation(handler_call_details)
            return handler and self._while_valid(handler, secret)

        # As a stream, whatever the method, so that none of a stranger's request is read.
        async def refuse(_: object, context: Context) -> None:
            async with aborting(context):
                self._gate.check_operator(secret, host_of(context.peer()), method)

        return grpc.stream_stream_rpc_method_handler(refuse)

    def _while_valid(self, handler: Any, secret: str) -> Any:
        """A credential may be revoked or expire during a call, even before its request comes."""

        async def confirm(context: Context) -> None:
            async with aborting(context):
                self._gate.confirm_operator(secret)

        async def answer(request: object, context: Context) -> Any:
            await confirm(context)
            return await handler.unary_unary(request, context)

        async def stream(request: object, context: Context) -> AsyncIterator[Any]:
            messages = (handler.unary_stream or handler.stream_stream)(request, context)
            while True:
                coming = asyncio.ensure_future(anext(messages, None))
                try:
                    while not (await asyncio.wait([coming], timeout=_RECHECK_SECONDS))[0]:
                        await confirm(context)
                finally:
                    coming.cancel()
                if (message := coming.result()) is None:
                    return
                await confirm(context)
                yield message

        if not handler.response_streaming:
            return handler._replace(unary_unary=answer)
        kind = "stream_stream" if handler.request_streaming else "unary_stream"
        return handler._replace(**{kind: stream})
