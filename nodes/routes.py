"""The HTTP routes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from aiohttp import web
from server import PromptServer

from ..sharding.errors import ShardweaveError
from ..sharding.host import machine
from . import queued
from .runtime import RUNTIME


async def status(_: web.Request) -> web.Response:
    return web.json_response(RUNTIME.status())


async def devices(_: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(machine.device_list))


async def free(_: web.Request) -> web.Response:
    return await _between_jobs(_close)


async def restart(_: web.Request) -> web.Response:
    def again() -> None:
        if wanted := RUNTIME.pool.devices:
            _close()
            RUNTIME.pool.ensure(wanted, machine.launch())

    return await _between_jobs(again)


def _close() -> None:
    with RUNTIME.pool.lock:
        RUNTIME.pool.close()


async def _between_jobs(action: Callable[[], None]) -> web.Response:
    if PromptServer.instance.prompt_queue.get_tasks_remaining():
        return web.json_response({"error": "A job is running. Cancel it, or wait."}, status=409)
    try:
        await asyncio.to_thread(action)
    except ShardweaveError as error:
        return web.json_response({"error": str(error)}, status=500)
    return web.json_response(RUNTIME.status())


def register() -> None:
    if server := getattr(PromptServer, "instance", None):  # scripts load nodes without one
        server.routes.get("/shardweave/status")(status)
        server.routes.get("/shardweave/devices")(devices)
        server.routes.post("/shardweave/free")(free)
        server.routes.post("/shardweave/restart")(restart)
        server.add_on_prompt_handler(queued.remember)
