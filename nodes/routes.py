"""The HTTP routes."""

from __future__ import annotations

from aiohttp import web
from server import PromptServer

from ..sharding.cluster.pool import POOL


async def status(_: web.Request) -> web.Response:
    return web.json_response(POOL.status())


def register() -> None:
    if server := getattr(PromptServer, "instance", None):  # scripts load nodes without one
        server.routes.get("/shardweave/status")(status)
