"""The operator's commands: stop, retrain, leave out and revoke."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from fedmocha.coordinator.access.gate import Gate, host_of
from fedmocha.coordinator.access.invites import not_erased, revoke
from fedmocha.coordinator.access.registry import Refusal
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.member import MemberStatus
from fedmocha.coordinator.serve.calls import Context, Unfinished, abort, aborting
from fedmocha.coordinator.serve.hub import Hub
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.protocol.messages import Goodbye
from fedmocha.protos.v1 import control_pb2 as wire
from fedmocha.protos.v1.control_pb2_grpc import ControlServicer

_STOPPING = "the coordinator is stopping"
_RETRYING = ". The coordinator keeps trying; if it stops before that works, repeat the command"
_log = logging.getLogger(__name__)


class ControlService(ControlServicer):
    """Each call answers only once its effect is on the disk."""

    def __init__(
        self, hub: Hub, gate: Gate, save: Callable[[], Awaitable[None]], *, insecure: bool
    ) -> None:
        self._hub = hub
        self._gate = gate
        self._save = save
        self._insecure = insecure

    async def Stop(self, request: wire.StopRequest, context: Context) -> wire.StopResponse:
        _log.info("stopping at an operator's word")
        self._gate.record("stopped", host=host_of(context.peer()))
        if request.agents_too:
            self._hub.dismiss_all(Goodbye("the operator has stopped the fleet", 0))
        try:
            await self._save()
        except FedmochaError as error:
            outcome = "the coordinator is stopping, and will resume from its last good checkpoint"
            await abort(context, Unfinished(f"{outcome}, since it could not save: {error}"))
        finally:
            self._hub.end()
        return wire.StopResponse()

    async def Retrain(self, request: wire.RetrainRequest, context: Context) -> wire.RetrainResponse:
        async with aborting(context):
            if self._hub.ended.done():
                raise Unfinished(f"nothing was done: {_STOPPING}")
            waits_for = self._hub.retrain()
        self._gate.record("retrained", host=host_of(context.peer()))
        async with aborting(context, "retraining has begun, but that is not saved yet", _RETRYING):
            await self._save()
        return wire.RetrainResponse(waits_for=waits_for)

    async def LeaveOut(
        self, request: wire.LeaveOutRequest, context: Context
    ) -> wire.LeaveOutResponse:
        hub, name = self._hub, request.name
        async with aborting(context):
            if name not in hub.machine.devices:
                raise InputError(f"the fleet has no device called {name[:200]!r}")
            if request.undo and name in self._gate.registry.revoked():
                raise InputError(f"{name!r} is revoked: only an invite with its --name undoes that")
            if request.undo and takes_part(hub.machine, name):
                raise InputError(f"{name!r} has not been left out")
            (hub.readmit if request.undo else hub.leave_out)(name)
            if hub.ended.done():
                raise Unfinished(f"nothing was done about {name}: {_STOPPING}")
        event = "let-back-in" if request.undo else "left-out"
        _log.info("%s is %s", name, event.replace("-", " "))
        self._gate.record(event, name=name, host=host_of(context.peer()))
        outcome = "is out of training, but its vectors are not erased yet"
        if request.undo:
            outcome = "takes part again, but that is not saved yet"
        async with aborting(context, f"{name} {outcome}", _RETRYING):
            await self._save()
        return wire.LeaveOutResponse()

    async def Revoke(self, request: wire.RevokeRequest, context: Context) -> wire.RevokeResponse:
        gate, host = self._gate, host_of(context.peer())
        name = None if request.all_invites else request.name[:200]
        try:
            if self._insecure or gate.folder is None:
                why = "with --insecure there are no" if self._insecure else "`run` keeps no"
                raise InputError(f"{why} credentials: use `fedmocha leave-out`")
            done = await asyncio.to_thread(revoke, gate.registry, gate.folder, name, host)
        except FedmochaError as error:
            await abort(context, error if isinstance(error, InputError) else Unfinished(error))
        _log.info("revoked %s", name or "every invite")
        if name is not None and done.device:
            cut_off(self._hub, name)
            try:
                if self._hub.ended.done():
                    raise FedmochaError(_STOPPING)
                await self._save()
            except FedmochaError as error:
                await abort(context, Unfinished(not_erased(name, error)))
        return wire.RevokeResponse(**done._asdict())


def takes_part(machine: Coordinator, name: str) -> bool:
    return name in machine.devices and machine.devices[name].status is not MemberStatus.LEFT_OUT


def cut_off(hub: Hub, name: str) -> None:
    if (stream := hub.streams.get(name)) is not None:
        hub.detach(stream, Refusal(f"the credential of {name!r} has been revoked"))
    if takes_part(hub.machine, name):
        hub.leave_out(name)
