"""The `Status` service. Whoever runs the server checks the operator's credential."""

import asyncio
import hmac
from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.watch.cache import Rationed
from fedmocha.coordinator.watch.relations import relationship_map
from fedmocha.coordinator.watch.views import LARGEST_PAGE, TIMELINE_ROWS, Views, round_message
from fedmocha.core.errors import InputError
from fedmocha.core.words import quote
from fedmocha.protos.v1 import status_pb2 as pb
from fedmocha.protos.v1 import status_pb2_grpc

_USUAL_PAGE = 100
_BATCH = 500
_OMEGA_ENTRIES = 250_000
_POLL_SECONDS = 0.05

_Context = grpc.aio.ServicerContext[Any, Any]


def add_status_service(
    server: grpc.aio.Server, coordinator: Coordinator, link: str = "", owner: str | None = None
) -> str:
    """Returns the service's full name. Given an `owner` secret, only that gets the `link`."""
    service = StatusService(Views(lambda: coordinator.run()), link, owner)
    status_pb2_grpc.add_StatusServicer_to_server(service, server)
    return str(pb.DESCRIPTOR.services_by_name["Status"].full_name)


class StatusService(status_pb2_grpc.StatusServicer):
    def __init__(self, views: Views, link: str, owner: str | None) -> None:
        self._views, self._link, self._owner = views, link, owner
        self._insights = Rationed(views.insights)
        self._map = Rationed(lambda: relationship_map(views.relationships()))

    async def GetStatus(self, request: pb.GetStatusRequest, context: _Context) -> pb.FleetStatus:
        limit = request.limit if request.HasField("limit") else _USUAL_PAGE
        choice = request.match, request.order, request.lost_to
        try:
            return self._views.status(request.offset, min(limit, LARGEST_PAGE), *choice)
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def ListDevices(
        self, request: pb.ListDevicesRequest, context: _Context
    ) -> AsyncIterator[pb.DeviceBatch]:
        survey = self._views.survey()
        for start in range(0, len(survey.ranked), _BATCH):
            yield pb.DeviceBatch(
                devices=map(survey.describe, survey.ranked[start : start + _BATCH])
            )

    async def WatchRounds(
        self, request: pb.WatchRoundsRequest, context: _Context
    ) -> AsyncIterator[pb.Round]:
        recent = self._views.run().history.recent
        seen = request.after if request.HasField("after") else recent[-1].round if recent else 0
        await context.send_initial_metadata(())
        # Polling the history leaves no queue to fill up behind a reader that has stopped reading.
        while True:
            for record in [each for each in self._views.run().history.recent if each.round > seen]:
                seen = record.round
                yield round_message(record)
            await asyncio.sleep(_POLL_SECONDS)

    async def GetHistory(self, request: pb.GetHistoryRequest, context: _Context) -> pb.RunHistory:
        rows = request.devices if request.HasField("devices") else TIMELINE_ROWS
        return self._views.history(min(rows, LARGEST_PAGE))

    async def GetDevice(self, request: pb.GetDeviceRequest, context: _Context) -> pb.DeviceDetail:
        device = self._views.run().devices.get(request.name)
        if device is None:
            await context.abort(
                grpc.StatusCode.NOT_FOUND, f"no device is called {quote(request.name)}"
            )
        return self._views.details([device])[0]

    async def GetModel(self, request: pb.GetModelRequest, context: _Context) -> pb.DeviceModel:
        model = self._views.model()
        if model is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "there is no model yet")
        if request.name not in model.positions:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"{quote(request.name)} has no model")
        model = model.of(request.name)
        try:
            coef, intercept = model.in_users_units(request.name)
        except InputError as error:  # It is not linear.
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.DeviceModel(
            features=model.feature_names,
            classes=model.schema.classes,
            coef=coef.ravel().tolist(),
            intercept=intercept.tolist(),
        )

    async def GetRelationships(
        self, request: pb.GetRelationshipsRequest, context: _Context
    ) -> pb.RelationshipMap:
        return self._map.get(self._views.stage())

    async def GetInsights(self, request: pb.GetInsightsRequest, context: _Context) -> pb.Insights:
        return self._insights.get(self._views.stage())

    async def GetLink(self, request: pb.GetLinkRequest, context: _Context) -> pb.Link:
        given = str(dict(context.invocation_metadata() or ()).get("authorization", ""))
        if self._owner and not hmac.compare_digest(
            given.split()[-1].encode(), self._owner.encode()
        ):
            reason = "the link outlasts any invite, so ask for it with the coordinator's --state"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        if not self._link:
            reason = "it serves no page: start it with --page on"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
        return pb.Link(url=self._link)

    async def GetOmega(self, request: pb.GetOmegaRequest, context: _Context) -> pb.OmegaRows:
        omega = self._views.relationships()
        if omega is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no relationships are known")
        everyone = np.arange(len(omega.names))
        most = max(_OMEGA_ENTRIES // len(everyone), 1)
        rows = everyone[request.offset : request.offset + min(request.limit or most, most)]
        return pb.OmegaRows(
            tasks=len(everyone),
            names=[omega.names[row] for row in rows],
            values=omega.block(rows, everyone).ravel().tolist(),
        )
