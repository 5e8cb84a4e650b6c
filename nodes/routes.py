"""The HTTP routes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web
from server import PromptServer

from ..sharding import settings
from ..sharding.errors import ShardweaveError
from ..sharding.host import machine
from ..sharding.host.default_devices import default_devices
from . import comparison, early_start, queued, switch
from .runtime import IDLE_TIMER, READINESS, RUNTIME

_BUSY = "A job is running. Cancel it, or wait."
_ABOUT_SETTINGS = ("chosen_devices", "variables", "problems")


async def status(_: web.Request) -> web.Response:
    return web.json_response(RUNTIME.status())


async def devices(_: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(machine.device_list))


async def switch_state(_: web.Request) -> web.Response:
    """Every page asks as it loads, so this must not look for the cards that Windows hides."""
    reading = settings.read()
    gpus = await asyncio.to_thread(machine.likely_gpu_count)
    is_fixed = "all_workflows" in reading.variables
    return web.json_response(
        {"on": reading.settings.all_workflows, "fixed": is_fixed, "gpus": gpus}
    )


async def get_settings(_: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(_settings))


async def change_settings(request: web.Request) -> web.Response:
    try:
        body = await request.json()
    except ValueError:
        body = None
    if not isinstance(body, dict):
        return _refusal(400, 'Send a JSON object of settings, such as {"all_workflows": true}.')
    # A script may send back all that it was given.
    changes = {name: value for name, value in body.items() if name not in _ABOUT_SETTINGS}
    before = settings.current()
    try:
        settings.check(changes)
        if "devices" in changes and not settings.cluster_address():
            await asyncio.to_thread(machine.devices, changes["devices"], RUNTIME.pool)
        await asyncio.to_thread(settings.store, changes)
    except ShardweaveError as error:
        return _refusal(400, str(error))
    except OSError as error:
        return _refusal(500, f"The settings could not be saved, and stay as they were: {error}")
    PromptServer.instance.send_sync("shardweave.settings", {})  # every open page then asks anew
    switch.on_change()
    IDLE_TIMER.check()
    now = settings.current()
    if (now.all_workflows, now.devices) != (before.all_workflows, before.devices):
        await asyncio.to_thread(READINESS.follow_settings)
    return await get_settings(request)


def _settings() -> dict[str, Any]:
    reading = settings.read()
    problems = reading.problems
    chosen: tuple[str, ...] | None = None
    # To count a cluster's GPUs, a process would have to start.
    if not settings.unchecked_cluster_address():
        try:
            chosen = default_devices(RUNTIME.pool, lambda notice: problems.append(str(notice)))
        except ShardweaveError as error:
            chosen = ()
            problems.append(str(error))
    about = zip(_ABOUT_SETTINGS, (chosen, reading.variables, problems), strict=True)
    return {**asdict(reading.settings), **dict(about)}


async def free(_: web.Request) -> web.Response:
    return await _between_jobs(RUNTIME.pool.free)


async def restart(_: web.Request) -> web.Response:
    pool = RUNTIME.pool
    try:  # on a cluster, `auto` waits for Ray
        wanted = pool.latest_devices or await asyncio.to_thread(
            default_devices, pool, lambda _: None
        )
    except ShardweaveError as error:
        return _refusal(500, str(error))
    return await _between_jobs(lambda: pool.restart(wanted, machine.launch()))


async def compare(request: web.Request) -> web.Response:
    if PromptServer.instance.prompt_queue.get_tasks_remaining():
        return _refusal(409, _BUSY)
    if not RUNTIME.last_job.repeats.in_order():
        return _refusal(400, "There is nothing to compare. Run a job on all GPUs first.")
    comparison.queue(request.query.get("client_id"))
    return web.json_response(RUNTIME.status())


async def _between_jobs(begin: Callable[[], None]) -> web.Response:
    """Jobs are queued on this same thread, so none can come between the check and `begin`."""
    await asyncio.to_thread(READINESS.wait)
    if PromptServer.instance.prompt_queue.get_tasks_remaining():
        return _refusal(409, _BUSY)
    try:
        begin()
        await asyncio.to_thread(RUNTIME.pool.settle)
    except ShardweaveError as error:
        return _refusal(500, str(error))
    return web.json_response(RUNTIME.status())


def _refusal(status: int, error: str) -> web.Response:
    return web.json_response({"error": error}, status=status)


def register() -> None:
    if server := getattr(PromptServer, "instance", None):  # scripts load nodes without one
        server.routes.get("/shardweave/status")(status)
        server.routes.get("/shardweave/devices")(devices)
        server.routes.get("/shardweave/switch")(switch_state)
        server.routes.get("/shardweave/settings")(get_settings)
        server.routes.post("/shardweave/settings")(change_settings)
        server.routes.post("/shardweave/compare")(compare)
        server.routes.post("/shardweave/free")(free)
        server.routes.post("/shardweave/restart")(restart)
        server.add_on_prompt_handler(queued.remember)
        server.add_on_prompt_handler(switch.on_prompt)
        RUNTIME.pool.after_start.append(switch.on_workers_started)
        early_start.register(server.app)
