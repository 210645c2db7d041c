"""A typed client of a coordinator's `Status` service. It imports no numerical package."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self, TypeVar

import grpc

from fedmocha.protos.address import Address
from fedmocha.protos.channel import explain, open_channel
from fedmocha.protos.invite import Invite
from fedmocha.protos.v1 import status_pb2 as pb
from fedmocha.protos.v1.status_pb2_grpc import StatusStub

_Answer = TypeVar("_Answer")


class Client:
    """Each method returns messages of `status.proto`, or raises a `FedmochaError` that says why."""

    def __init__(self, invite: Invite, timeout: float = 15.0) -> None:
        self._invite = invite
        self._timeout = timeout
        self._channel = open_channel(invite)
        self._lost = False

    @classmethod
    def from_state(cls, folder: str | Path) -> Self:
        """Connect on the coordinator's own machine, from its state folder."""
        return cls(Invite.of_operator(Path(folder)))

    @classmethod
    def from_invite(cls, invite: str) -> Self:
        """Connect with what `fedmocha invite --operator` printed."""
        return cls(Invite.parse(invite))

    @classmethod
    def insecure(cls, address: str) -> Self:
        """Connect to a coordinator that runs with --insecure."""
        return cls(Invite((Address.to_dial(address),)))

    def status(
        self, limit: int = 100, offset: int = 0, match: str = "", order: str = "", lost_to: str = ""
    ) -> pb.FleetStatus:
        """The run at a glance, with up to 1,000 of its devices, worst first."""
        request = pb.GetStatusRequest(
            limit=limit, offset=offset, match=match, order=order, lost_to=lost_to
        )
        return self._ask(self._stub.GetStatus, request)

    def devices(self) -> list[pb.DeviceStatus]:
        """Every device, worst first."""
        with self._explained():
            batches = self._stub.ListDevices(pb.ListDevicesRequest(), timeout=8 * self._timeout)
            return [device for batch in batches for device in batch.devices]

    def rounds(self, after: int | None = None) -> Iterator[pb.Round]:
        """Each round as it closes, for as long as the coordinator runs."""
        stream = self._stub.WatchRounds(pb.WatchRoundsRequest(after=after))
        try:
            with self._explained():
                yield from stream
        finally:
            stream.cancel()

    def history(self, devices: int | None = None) -> pb.RunHistory:
        return self._ask(self._stub.GetHistory, pb.GetHistoryRequest(devices=devices))

    def device(self, name: str) -> pb.DeviceDetail:
        return self._ask(self._stub.GetDevice, pb.GetDeviceRequest(name=name))

    def model(self, name: str) -> pb.DeviceModel:
        return self._ask(self._stub.GetModel, pb.GetModelRequest(name=name))

    def relationships(self) -> pb.RelationshipMap:
        return self._ask(self._stub.GetRelationships, pb.GetRelationshipsRequest())

    def omega(self, offset: int = 0, limit: int = 0) -> pb.OmegaRows:
        """Rows of Ω from `offset` on: `limit` of them, or as many as one answer holds."""
        return self._ask(self._stub.GetOmega, pb.GetOmegaRequest(offset=offset, limit=limit))

    def insights(self) -> pb.Insights:
        return self._ask(self._stub.GetInsights, pb.GetInsightsRequest())

    def link(self) -> str:
        """The live page's link, with its token."""
        return self._ask(self._stub.GetLink, pb.GetLinkRequest()).url

    def close(self) -> None:
        self._lost = False
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _stub(self) -> StatusStub:
        if self._lost:
            # The coordinator's name may stand for another address by now.
            self._channel.close()
            self._channel, self._lost = open_channel(self._invite), False
        return StatusStub(self._channel)

    def _ask(self, method: Callable[..., _Answer], request: object) -> _Answer:
        with self._explained():
            return method(request, timeout=self._timeout)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            self._lost = error.code() == grpc.StatusCode.UNAVAILABLE
            raise explain(error, self._invite) from error
