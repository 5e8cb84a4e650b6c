"""Runs queued jobs in the tests' process, so that a test can act between two of them."""

import asyncio
import importlib
import threading
import uuid
from dataclasses import dataclass, replace

from safetensors.torch import load_file

from shardweave.sharding.tools.harness.server import relative_error

from . import mixes
from .comfy import BOUND
from .mixes import Recipe
from .queues import Way

OURS = Way(shard=1)
UNET = Recipe(mixes.UNET, size=(64, 64))


@dataclass
class Turn:
    latents: list
    taken: int
    """The samplers that had begun before their turn, and were not started anew."""
    notices: list
    error: str


class Queue:
    """Does what ComfyUI's `prompt_worker` does."""

    def __init__(self, comfy, monkeypatch):
        self.comfy = comfy
        self.queue = comfy._server.prompt_queue
        self.runtime = importlib.import_module("shardweave.nodes.runtime").RUNTIME
        self.cache = "CLASSIC"
        self.ids = []
        self.executor = None
        self._way = OURS
        self._taken = []
        self._monkeypatch = monkeypatch
        scheduler = scheduler_file("scheduler").Scheduler
        take = scheduler.take

        def note_take(*args):
            self._taken.append(take(*args))
            return self._taken[-1]

        monkeypatch.setattr(scheduler, "take", note_take)

    def close(self):
        self.queue.wipe_queue()
        if self.executor:
            self.executor.reset()
        for settings in (Way(on_stock=True).settings, {"side_by_side": True, "devices": "auto"}):
            self.comfy.request("/shardweave/settings", settings)

    def add_node(self, function, *inputs, gives="*", **attributes):
        """Makes it another pack's node, with the function's name."""
        import nodes

        types = {"required": dict.fromkeys(inputs, ("*", {}))}
        members = {"FUNCTION": "run", "run": staticmethod(function), "RETURN_TYPES": (gives,)}
        members |= {"INPUT_TYPES": staticmethod(lambda: types), **attributes}
        kind = type(function.__name__, (), members)
        self._monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, kind.__name__, kind)

    def play(self, jobs, way=OURS, after=None):
        """Each job is a recipe, or one with a function that edits its graph. `after` is called with
        each job's number, once that has ended."""
        import execution

        self.comfy.request("/shardweave/settings", way.settings)
        sizes = {"lru": 100, "ram": 0, "ram_inactive": 0}
        server = self.comfy._server
        self.executor = execution.PromptExecutor(server, execution.CacheType[self.cache], sizes)
        self.ids = []
        self._way = way
        for job in jobs:
            self.add(job)
        turns = []
        while self.queue.queue:
            turns.append(self._run_next())
            if after:
                after(len(turns) - 1)
        return turns

    def add(self, job):
        import execution

        recipe, edit = (job, None) if isinstance(job, Recipe) else job
        number = len(self.ids)
        graph = mixes.workflow(recipe, number, self.comfy.library, self._way)
        if edit:
            edit(graph)
        self.comfy._server.trigger_on_prompt({"prompt": graph.nodes})
        self.ids.append(uuid.uuid4().hex)
        checking = execution.validate_prompt(self.ids[-1], graph.nodes, None)
        _, error, outputs, node_errors = asyncio.run(checking)
        assert not error and not node_errors, (error, node_errors)
        self.queue.put((number, self.ids[-1], graph.nodes, {}, sorted(outputs), {}))

    def add_from_another_thread(self, job):
        """For a job that comes while another runs, whose thread has an event loop already."""
        thread = threading.Thread(target=self.add, args=[job])
        thread.start()
        thread.join()

    def compare(self, jobs, way=OURS, after=None, before=lambda: None):
        before()
        stocks = self.play(jobs, replace(way, on_stock=True), after)
        before()
        turns = self.play(jobs, way, after)
        for turn, stock in zip(turns, stocks, strict=True):
            assert turn.error == stock.error
            assert stock.latents or stock.error
            assert not any(notice["left_to_stock"] for notice in turn.notices)
            for latent, expected in zip(turn.latents, stock.latents, strict=True):
                assert relative_error(latent, expected) <= BOUND
        return turns

    def _run_next(self):
        (_, job_id, graph, extra, outputs, _), ticket = self.queue.get()
        self._taken = []
        self.executor.execute(graph, job_id, extra, outputs)
        status = self.runtime.status()["last_job"]
        status = status if status["id"] == job_id else {}
        self.queue.task_done(ticket, {}, None)
        saved = self.executor.history_result["outputs"].values()
        folder = self.comfy.base / "output" / mixes.FOLDER
        files = [folder / file["filename"] for each in saved for file in each.get("latents", ())]
        return Turn(
            [load_file(file)["latent_tensor"] for file in files],
            sum(self._taken),
            status.get("notices", []),
            self.executor.status_messages[-1][1].get("exception_type", ""),
        )


def inputs_of(graph, kind):
    return next(node["inputs"] for node in graph.nodes.values() if node["class_type"] == kind)


def through(kind, name, /, **more):
    """An edit that passes one of the sampler's inputs through another node."""

    def edit(graph):
        inputs = inputs_of(graph, "KSampler")
        inputs[name] = graph.add(kind, value=inputs[name], **more)

    return edit


def early(turns):
    return [number for number, turn in enumerate(turns) if turn.taken]


def causes(turn):
    return [notice["cause"].partition(" (node")[0] for notice in turn.notices]


def scheduler_file(name):
    return importlib.import_module(f"shardweave.sharding.scheduler.{name}")
