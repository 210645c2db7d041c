"""The live page and the Prometheus metrics, over HTTP."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.http import HttpProcessingError

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.watch import site
from fedmocha.coordinator.watch.cache import Rationed
from fedmocha.coordinator.watch.metrics import exposition
from fedmocha.coordinator.watch.views import LARGEST_PAGE, Views
from fedmocha.protos.plain import plain

_SCRIPTS = {name: site.ASSETS / name for name in (*site.SHARED_SCRIPTS, "live.js")}
_SCRIPTS["plotly.js"] = site.CHART_LIBRARY  # Last, so that the words are shown before it loads.
_FILES = _SCRIPTS | {"page.css": site.ASSETS / "page.css"}
_POLICY = site.policy("'self'", "'self'") + "; connect-src 'self'; frame-ancestors 'none'"
_CHALLENGE = {"WWW-Authenticate": "Bearer"}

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
                web.get("/", self._shell),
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

    async def _shell(self, request: web.Request) -> web.Response:
        # The shell holds no data. It is the body of a refusal too, because a tab that is reloaded
        # has its credential in session storage. A cookie would reach every port of this host.
        allowed = self._authorize(request.query.get("token") or _bearer(request))
        return web.Response(
            text=self._document,
            content_type="text/html",
            status=200 if allowed else 401,
            headers=None if allowed else _CHALLENGE,
        )

    async def _status(self, request: web.Request) -> web.Response:
        limit = request.query.get("limit", "0")
        if not (limit.isdecimal() and len(limit) < 10):
            raise web.HTTPBadRequest(text="limit must be a whole number")
        match = request.query.get("match", "")
        status = self._views.status(0, min(int(limit), LARGEST_PAGE), match)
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
