"""Runs a queue of `mixes.py` on a server, on stock or on the workers, and compares the two."""

import asyncio
import itertools
import shutil
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import aiohttp
import psutil
from safetensors.torch import load

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import relative_error

from . import mixes
from .comfy import BOUND, cpus

_SILENT_SECONDS = 90
_STEPS_BEFORE_ENDING = 3
_STEPS_AFTER_KILL = 30
"""A job that outlives the killed worker by so many is cancelled."""


@dataclass(frozen=True)
class Way:
    """With our loaders and that `shard`, or with the switch where that is None."""

    workers: int = 2
    shard: int | None = None
    on_stock: bool = False
    side_by_side: bool = True

    @property
    def has_our_loaders(self):
        return self.shard is not None and not self.on_stock

    @property
    def settings(self):
        return {
            "all_workflows": self.shard is None and not self.on_stock,
            "side_by_side": self.side_by_side and not self.on_stock,
            **cpus(self.workers),
        }

    def clip(self, graph, name):
        kind = "ShardweaveCLIPLoader" if self.has_our_loaders else "CLIPLoader"
        return graph.add(kind, clip_name=name, type="stable_diffusion")

    def model(self, graph, name):
        if self.has_our_loaders:
            return graph.sharded(name, cpus(self.workers, shard=self.shard))
        # The order of nodes depends on the graph's shape, so one takes the layout's place.
        return graph.stock(
            name, "default" if self.shard is None else graph.value("default", 0, True)
        )


@dataclass(frozen=True)
class Turn:
    number: int
    recipe: mixes.Recipe
    ending: tuple
    """ComfyUI's last message, and an error's node and kind."""
    error: str
    outputs: list
    """The ids of the output nodes, in the order in which they have run."""
    latents: list
    status: dict
    """The status route's `last_job` at its end, or nothing if that was another job."""

    @property
    def early_calls(self):
        return self.status.get("early_calls", 0)

    def __str__(self):
        plain = vars(mixes.Recipe())
        return (
            f"job {self.number}: { {k: v for k, v in vars(self.recipe).items() if v != plain[k]} }"
        )


@dataclass(frozen=True)
class Played:
    turns: list
    effects: list
    """Each side effect, after the number of the job that was running."""
    files: list


def play(comfy, queue, way):
    """The whole queue is there before its first job starts, and ComfyUI's cache is empty."""
    graphs = [mixes.workflow(recipe, n, comfy.library, way) for n, recipe in enumerate(queue)]
    user = _User(comfy, queue, graphs, way)
    folder = comfy.base / "output" / mixes.FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    _begin_afresh(comfy, way.settings)
    comfy.request("/diary/open", {})
    try:
        with ThreadPoolExecutor(1) as thread:  # the browser's tests leave an event loop in this one
            thread.submit(asyncio.run, user.sit_through()).result()
    finally:
        comfy.request("/queue", {"clear": True})
        comfy.request("/interrupt", {})
        diary = comfy.request("/diary/close", {})
        _begin_afresh(comfy, {"all_workflows": False, "side_by_side": True, "devices": "auto"})
    history = {k: v for k, v in comfy.request("/history").items() if k in user.numbers}
    comfy.request("/history", {"clear": True})
    assert [job for job, _ in itertools.groupby(user.heard_of)] == list(history)
    turns = [
        _turn(user.numbers[job], queue, entry, diary["statuses"][job]["last_job"], folder)
        for job, entry in history.items()
    ]
    effects = [(user.numbers[job], name) for job, name in diary["effects"]]
    return Played(turns, effects, sorted(file.name for file in folder.iterdir()))


def on_stock(comfy, queue, way):
    return play(comfy, queue, replace(way, on_stock=True))


def compare(comfy, queue, way):
    """Gives our turns."""
    stock = on_stock(comfy, queue, way)
    ours = play(comfy, queue, way)
    check(ours, stock)
    return ours.turns


def ran_early(turns):
    """Whole jobs only, since a list's entries count as early too."""
    return [turn.number for turn in turns if turn.early_calls and turn.recipe.entries == 1]


def check(ours, stock):
    assert [turn.number for turn in ours.turns] == [turn.number for turn in stock.turns]
    wrong = [
        f"{turn}: {difference}"
        for turn, expected in zip(ours.turns, stock.turns, strict=True)
        if (difference := _difference(turn, expected))
    ]
    assert not wrong, "\n".join(wrong)
    assert ours.effects == stock.effects
    assert ours.files == stock.files


def _difference(turn, expected):
    recipe = turn.recipe
    is_sound = not recipe.fault and not recipe.ending
    assert (expected.ending[0] == "execution_success") == is_sound, f"{turn}: {expected.error}"
    was_killed = recipe.ending == "kill" and "died" in turn.error
    if turn.ending != expected.ending and not was_killed:
        return f"{turn.ending} in place of {expected.ending}. {turn.error}"
    if turn.outputs != expected.outputs:
        return f"its outputs were {turn.outputs}, and stock's {expected.outputs}"
    if is_sound and (left := [n for n in turn.status.get("notices", ()) if n["left_to_stock"]]):
        return f"the workers did not compute it: {left}"
    assert len(expected.latents) == recipe.entries * is_sound
    for latent, stocks in zip(turn.latents, expected.latents, strict=True):
        assert stocks.std() > 1e-3
        if latent.shape != stocks.shape or not relative_error(latent, stocks) <= BOUND:
            return f"its result is not stock's, with {turn.early_calls} early calls"
    return ""


def _turn(number, queue, entry, status, folder):
    kind, last = entry["status"]["messages"][-1]
    cause = (last["node_id"], last["exception_type"]) if kind == "execution_error" else ()
    saved = (file for output in entry["outputs"].values() for file in output.get("latents", ()))
    return Turn(
        number,
        queue[number],
        (kind, *cause),
        last.get("exception_message", ""),
        list(entry["outputs"]),
        [load((folder / file["filename"]).read_bytes())["latent_tensor"] for file in saved],
        status if status["id"] == last["prompt_id"] else {},
    )


def _begin_afresh(comfy, settings):
    comfy.request("/shardweave/settings", settings)
    comfy.request("/free", {"free_memory": True})  # ComfyUI acts on it before or after this job
    graph = Graph()
    if comfy.status()["pool"]["state"] != "stopped":
        graph.layout({})  # or the first job with the switch off would end the workers
    comfy.run(graph.save(graph.latent((1, 1, 1, 1))))


class _User:
    """Acts only while a job is held or endless, so that each run has the same queue."""

    def __init__(self, comfy, queue, graphs, way):
        self.numbers = {}
        """By the jobs' ids."""
        self.heard_of = []
        """The job that each event was about."""
        self._comfy = comfy
        self._queue = queue
        self._graphs = graphs
        self._way = way
        self._client = uuid.uuid4().hex
        self._waiting = {}
        """The ids of the jobs that have not ended, by their numbers."""
        self._has_acted = set()
        self._steps = Counter()

    async def sit_through(self):
        async with (
            aiohttp.ClientSession(self._comfy.url) as http,
            http.ws_connect("/ws", params={"clientId": self._client}, max_msg_size=0) as channel,
        ):
            await channel.receive()
            gate = Graph()
            gate.add("PreviewAny", source=gate.add("Hold", value=gate.value(0), name=""))
            self._send(gate)
            while self._waiting or not self.numbers:
                message = await channel.receive(_SILENT_SECONDS)
                if not isinstance(message.data, bytes):
                    self._hear(message.json()["type"], message.json()["data"])

    def _hear(self, kind, data):
        job = data.get("prompt_id")
        if job in self.numbers:
            self.heard_of.append(job)
        if kind == "held":
            if job in self.numbers:
                self._act(job)
            else:
                for number in range(len(self._queue)):
                    self._submit(number)
            self._comfy.request("/release", {})
        elif kind == "progress" and data["max"] >= mixes.ENDLESS // 2:
            self._stop_in_time(job)
        elif kind == "executing" and data["node"] is None and job in self.numbers:
            del self._waiting[self.numbers[job]]

    def _stop_in_time(self, job):
        number = self.numbers[job]
        ending = self._queue[number].ending
        assert ending, f"Job {number} has shown another's progress."
        kills = ending == "kill" and not self._way.on_stock
        self._steps[job] += 1
        if self._steps[job] == _STEPS_BEFORE_ENDING:
            self._act(job)
            if kills:
                psutil.Process(self._comfy.pids()[number % self._way.workers]).kill()
        if self._steps[job] == _STEPS_BEFORE_ENDING + _STEPS_AFTER_KILL * kills:
            self._comfy.request("/interrupt", {"prompt_id": job})

    def _act(self, job):
        """To move a job to the front, one deletes it and queues it again."""
        if job in self._has_acted:
            return
        self._has_acted.add(job)
        for act, number in self._queue[self.numbers[job]].acts:
            if number in self._waiting:
                self._comfy.request("/queue", {"delete": [self._waiting.pop(number)]})
                if act == "front":
                    self._submit(number, front=True)

    def _submit(self, number, **place):
        self._waiting[number] = job = self._send(self._graphs[number], **place)
        self.numbers[job] = number

    def _send(self, graph, **place):
        body = {"prompt": graph.nodes, "client_id": self._client, **place}
        answer = self._comfy.request("/prompt", body)
        assert not answer["node_errors"], answer
        return answer["prompt_id"]
