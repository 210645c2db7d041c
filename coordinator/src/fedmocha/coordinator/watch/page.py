"""The live page and the Prometheus metrics, over HTTP."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import urlencode

from aiohttp import WSMsgType, web
from aiohttp.http import HttpProcessingError

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.watch import site
from fedmocha.coordinator.watch.cache import Rationed
from fedmocha.coordinator.watch.metrics import exposition
from fedmocha.coordinator.watch.report import content
from fedmocha.coordinator.watch.views import LARGEST_PAGE, Views
from fedmocha.core.errors import InputError
from fedmocha.protos.plain import plain

_SCRIPTS = {name: site.ASSETS / name for name in (*site.SHARED_SCRIPTS, "live.js")}
_SCRIPTS["plotly.js"] = site.CHART_LIBRARY  # Last, so that the words are shown before it loads.
_FILES = _SCRIPTS | {"page.css": site.ASSETS / "page.css"}
_POLICY = site.policy("'self'") + "; connect-src 'self'; frame-ancestors 'none'"
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_PATIENCE = 10.0
_LONGEST_CREDENTIAL = 1024

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _is_our_fault(record: logging.LogRecord) -> bool:
    """The parser's complaint about a malformed request quotes it, credential and all."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_log = logging.getLogger(__name__)
_log.addFilter(_is_our_fault)


@asynccontextmanager
async def serve_page(
    coordinator: Coordinator, host: str, port: int, authorize: Callable[[str], bool]
) -> AsyncIterator[Callable[[str], str]]:
    """Serve until the block ends. Yields the function that turns a credential into a link."""
    page = _Page(Views(lambda: coordinator.run()), authorize)
    runner = web.AppRunner(page.application(), access_log=None, logger=_log, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield partial(_link, host, runner.addresses[0][1])
        await page.hand_over()
    finally:
        await runner.cleanup()


def _link(host: str, port: int, token: str) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    base = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
    return f"{base}?{urlencode({'token': token})}" if token else base


class _Page:
    def __init__(self, views: Views, authorize: Callable[[str], bool]) -> None:
        self._views = views
        self._authorize = authorize
        self._tabs: dict[web.WebSocketResponse, str] = {}
        self._parts = {name: Rationed(partial(self._encode, name)) for name in site.PARTS}
        self._document = site.document(
            '<link rel="stylesheet" href="assets/page.css">',
            "".join(f'<script defer src="assets/{name}"></script>' for name in _SCRIPTS),
        )

    def application(self) -> web.Application:
        application = web.Application()
        application.on_response_prepare.append(_add_headers)
        application.add_routes(
            [
                web.get("/", self._entrance),
                web.get("/live", self._shell),
                web.get("/api/ending", self._ending),
                web.get("/assets/{name}", _asset),
                web.get("/api/status", self._guarded(self._status)),
                web.get("/api/device", self._guarded(self._device)),
                web.get("/api/{part}", self._guarded(self._part)),
                web.get("/metrics", self._guarded(self._metrics)),
            ]
        )
        return application

    def _guarded(self, handler: _Handler) -> _Handler:
        async def guard(request: web.Request) -> web.StreamResponse:
            if not self._authorize(_bearer(request)):
                raise web.HTTPUnauthorized(
                    text="needs an operator's credential", headers=_CHALLENGE
                )
            return await handler(request)

        return guard

    async def _entrance(self, request: web.Request) -> web.Response:
        response, token = await self._shell(request), request.query.get("token") or _bearer(request)
        if not (token and self._authorize(token)):
            response.set_status(401)
            response.headers.update(_CHALLENGE)
        return response

    async def _shell(self, request: web.Request) -> web.Response:
        # It holds no data, and is open to all because a tab that is reloaded has its credential
        # in session storage. A cookie would reach every port of this host.
        return web.Response(text=self._document, content_type="text/html")

    async def _ending(self, request: web.Request) -> web.WebSocketResponse:
        """A tab waits here for `hand_over`. Its first message is its credential."""
        socket = web.WebSocketResponse(max_msg_size=_LONGEST_CREDENTIAL, timeout=1)
        await socket.prepare(request)
        with suppress(TimeoutError):
            first = await socket.receive(_PATIENCE)
            if first.type is WSMsgType.TEXT and self._authorize(first.data):
                self._tabs[socket] = first.data
                try:
                    await socket.receive()
                finally:
                    del self._tabs[socket]
        return socket

    async def hand_over(self) -> None:
        """Leave a finished run's report with each open tab, which can then do without us."""
        run, tabs = self._views.run(), dict(self._tabs)
        with suppress(TimeoutError):
            if tabs and run.phase == "finished":
                text = content(replace(run, live=False, fleet_notes=run.notes()))
                sends = (
                    tab.send_str(text) for tab, token in tabs.items() if self._authorize(token)
                )
                await asyncio.wait_for(asyncio.gather(*sends, return_exceptions=True), _PATIENCE)
            await asyncio.wait_for(asyncio.gather(*(tab.close() for tab in tabs)), _PATIENCE)

    async def _status(self, request: web.Request) -> web.Response:
        offset, limit = (request.query.get(name, "0") for name in ("offset", "limit"))
        if not all(each.isdecimal() and len(each) < 10 for each in (offset, limit)):
            raise web.HTTPBadRequest(text="offset and limit must be whole numbers")
        choice = (request.query.get(name, "") for name in ("match", "order", "lost_to"))
        try:
            status = self._views.status(int(offset), min(int(limit), LARGEST_PAGE), *choice)
        except InputError as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        return web.json_response(plain(status), dumps=site.to_json)

    async def _device(self, request: web.Request) -> web.Response:
        device = self._views.run().devices.get(request.query.get("name", ""))
        if device is None:
            raise web.HTTPNotFound(text="no such device")
        return web.json_response(plain(self._views.details([device])[0]), dumps=site.to_json)

    async def _part(self, request: web.Request) -> web.Response:
        part = self._parts.get(request.match_info["part"])
        if part is None:
            raise web.HTTPNotFound
        return web.json_response(text=part.get(self._views.stage()))

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=exposition(self._views), headers=headers)

    def _encode(self, part: str) -> str:
        return site.to_json(site.PARTS[part](self._views))


def _bearer(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


async def _asset(request: web.Request) -> web.FileResponse:
    path = _FILES.get(request.match_info["name"])
    if path is None:
        raise web.HTTPNotFound
    return web.FileResponse(path, headers={"Cache-Control": "no-cache"})


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Content-Security-Policy"] = _POLICY
    response.headers["Referrer-Policy"] = "no-referrer"
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.setdefault("Cache-Control", "no-store")
