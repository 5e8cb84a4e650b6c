"""Runs a real ComfyUI server with the pack, in a scratch folder, and sends it jobs."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from safetensors.torch import load
from torch import Tensor

from ...cluster import processes
from ...errors import SetupError, ShardweaveError
from ...pack import ROOT
from .graph import Graph

FOLDERS = (
    "diffusion_models",
    "checkpoints",
    "text_encoders",
    "vae",
    "loras",
    "controlnet",
    "embeddings",
    "latent_upscale_models",
    "upscale_models",
)
"""Those in a server's `models`."""

_START_SECONDS = 300
_JOB_SECONDS = 600
_TIDY_SECONDS = 10
_PACK = ("__init__.py", "requirements.txt", "nodes", "sharding", "web", "workflows")


class JobFailed(ShardweaveError):
    def __init__(self, message: str, details: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.details = details


@dataclass(frozen=True)
class Job:
    latents: list[Tensor]
    seconds: float
    """The time from the start of execution to its end, by the server's clock."""
    events: list[Any]
    """What the server sent its client meanwhile. Previews are bytes."""
    log: str

    @property
    def latent(self) -> Tensor:
        return self.latents[0]

    def output(self, name: str) -> Any:
        """What an output node has sent the client under that name."""
        sent = (e for e in self.events if isinstance(e, dict) and e["type"] == "executed")
        return next(e["data"]["output"][name] for e in sent if name in e["data"]["output"])


def relative_error(result: Tensor, reference: Tensor) -> float:
    return float((result.double() - reference.double()).norm() / reference.double().norm())


class Server:
    """Writes nothing into `comfyui`. Its own files go to `base`, and it reads `models`, and
    the diffusion models in `checkpoints`."""

    may_leave = False
    """Whether a model of ours may be left to stock. Otherwise that fails the job, since its result
    would equal stock's and prove nothing."""

    def __init__(
        self,
        comfyui: Path,
        base: Path,
        models: Path,
        flags: Sequence[str],
        environment: Mapping[str, str] | None = None,
        extra_nodes: Sequence[Path] = (),
        checkpoints: Path | None = None,
    ) -> None:
        self.base = base
        _install(base, [Path(__file__).with_name("stand_ins.py"), *extra_nodes])
        _name_folders(base, models, checkpoints)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        command = [
            sys.executable,
            *(["-s"] if sys.flags.no_user_site else []),  # as the portable ComfyUI is started
            str(comfyui / "main.py"),
            "--listen=127.0.0.1",
            f"--port={port}",
            "--base-directory",
            str(base),
            "--disable-api-nodes",
            "--extra-model-paths-config",
            str(base / "models.yaml"),
            "--database-url=sqlite:///:memory:",
            *flags,
        ]
        variables = {**os.environ, "PYTHONIOENCODING": "utf-8", **(environment or {})}
        with open(base / "server.log", "wb") as log:
            self.process = subprocess.Popen(
                command, cwd=base, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def __enter__(self) -> Server:
        deadline = time.monotonic() + _START_SECONDS
        try:
            while self.process.poll() is None and time.monotonic() < deadline:
                try:
                    self.request("/queue")
                    return self
                except OSError:
                    time.sleep(0.2)
            raise SetupError(f"ComfyUI did not start:\n{self.log()[-3000:]}")
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        """Returns once the pool is gone too: Windows removes no file that a worker has mapped."""
        pool = []
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                pool = psutil.Process(self.process.pid).children(recursive=True)
        self.process.kill()
        self.process.wait()
        processes.wait(pool, _TIDY_SECONDS)  # the broker ends the others, and removes its folder
        processes.end(pool)

    @property
    def pid(self) -> int:
        """ComfyUI's own. The python.exe of a Windows venv is a launcher, with Python as a child."""
        started = psutil.Process(self.process.pid)
        for child in started.children():
            with contextlib.suppress(psutil.Error):
                if child.cmdline()[1:] == started.cmdline()[1:]:
                    return int(child.pid)
        return self.process.pid

    def log(self) -> str:
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def request(self, path: str, body: object = None) -> Any:
        return json.loads(self.fetch(path, body) or "null")

    def fetch(self, path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with self._http.open(request, timeout=60) as response:
            return bytes(response.read())

    def status(self) -> Any:
        return self.request("/shardweave/status")

    def left_to_stock(self) -> list[dict[str, Any]]:
        """Those notices of the latest job."""
        return [notice for notice in self.status()["notices"] if notice["left_to_stock"]]

    def run(self, graph: Graph) -> Job:
        """Raises `JobFailed` with the node's error."""
        before = len(self.log())
        with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop already
            execution = asyncio.wait_for(self._execute(graph), _JOB_SECONDS)
            events = thread.submit(asyncio.run, execution).result()
        data = {event["type"]: event["data"] for event in events if isinstance(event, dict)}
        if "execution_success" not in data:
            details = data.get("execution_error", {})
            raise JobFailed(details.get("exception_message", "The job was interrupted."), details)
        saved = [n["inputs"] for n in graph.nodes.values() if n["class_type"] == "SaveLatent"]
        files = [next(self.base.glob(f"output/{s['filename_prefix']}_*.latent")) for s in saved]
        latents = [load(file.read_bytes())["latent_tensor"] for file in files]
        for file in files:
            file.unlink()
        if not self.may_leave and (left := self.left_to_stock()):
            raise JobFailed(f"The workers did not compute it: {left[0]}", left[0])
        took = data["execution_success"]["timestamp"] - data["execution_start"]["timestamp"]
        return Job(latents, took / 1000, events, self.log()[before:])

    async def _execute(self, graph: Graph) -> list[Any]:
        # A socket, since polling would take time from the job that it waits for.
        client = uuid.uuid4().hex
        events: list[Any] = []
        async with (
            aiohttp.ClientSession(self.url) as http,
            http.ws_connect("/ws", params={"clientId": client}, max_msg_size=0) as channel,
        ):
            await channel.receive()  # the greeting: we are registered
            response = await http.post("/prompt", json={"prompt": graph.nodes, "client_id": client})
            if (answer := await response.json()).get("error") or answer["node_errors"]:
                raise JobFailed(f"ComfyUI refused the workflow: {answer}", answer)
            async for message in channel:
                event = message.data if isinstance(message.data, bytes) else message.json()
                events.append(event)
                match event:
                    case {"type": "executing", "data": {"node": None}}:
                        return events
        raise JobFailed(f"ComfyUI ended during the job:\n{self.log()[-3000:]}", {})


def _install(base: Path, node_files: Sequence[Path]) -> None:
    # Under a name that Python cannot import, as a user's clone may have.
    pack = base / "custom_nodes" / "ComfyUI-Shardweave.main"
    pack.mkdir(parents=True)
    copies = [(ROOT / name, pack) for name in _PACK] + [(node, pack.parent) for node in node_files]
    for source, folder in copies:
        if source.is_dir():
            shutil.copytree(source, folder / source.name)
        else:
            shutil.copy(source, folder)


def _name_folders(base: Path, models: Path, checkpoints: Path | None) -> None:
    paths = {"base_path": str(models), **{kind: kind for kind in FOLDERS}}
    sections = {"shardweave": paths}
    if checkpoints:  # in place of a link, which takes a privilege on Windows
        sections = {"checkpoints": {"diffusion_models": str(checkpoints)}, **sections}
    text = json.dumps(sections, ensure_ascii=False)  # JSON is YAML
    (base / "models.yaml").write_text(text, encoding="utf-8")
