"""Serves /metrics and /healthz."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from mnist_api.names import HEALTH_ROUTE, METRICS_ROUTE


@asynccontextmanager
async def serving(
    port: int, registry: CollectorRegistry, health_problem: Callable[[], str | None]
) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        problem = health_problem()
        status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
        return web.Response(text=problem or "ok", status=status)

    app = web.Application()
    app.add_routes([web.get(HEALTH_ROUTE, health), web.get(METRICS_ROUTE, make_aiohttp_handler(registry))])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
