"""The test server's stand-in for tests that are marked `serverless`.

ComfyUI's own executor runs each job in the tests' process, with the pack's real nodes, pool and
workers. Nothing listens, Ray does not start, and a pool of any size is ready in a moment.
"""

import asyncio
import contextlib
import gc
import importlib
import logging
import shutil
import sys
import uuid
from types import SimpleNamespace

from shardweave.sharding.tools.harness import server as harness
from shardweave.sharding.tools.harness.server import JobFailed

from .comfy import CUSTOM_NODES, LIBRARIES, Comfy
from .forks import ForkTransport, Template
from .workbench import ROOT


class Serverless(Comfy):
    """It loads nodes into this process for good, so only one is made, after the unit tests."""

    def __init__(self, release, base, library):
        self.release = release
        self.base = base
        self.library = library
        self._events = []
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        import execution

        sys.path.append(str(LIBRARIES))
        template = self._stack.enter_context(Template())
        self._keep_a_log()
        self._name_folders()
        self._server = asyncio.run(self._load_nodes())
        self._server.send_sync = self._note_event
        # Like the server's, this cache keeps only what the latest job has used.
        caching = (execution.CacheType.CLASSIC, {"ram": 0, "ram_inactive": 0})
        self._executor = execution.PromptExecutor(self._server, *caching)
        pool = importlib.import_module("shardweave.nodes.runtime").RUNTIME.pool
        pool._connect = lambda: ForkTransport(template, self.base)
        self._stack.callback(pool.close)
        return self

    def __exit__(self, *_):
        self._stack.close()

    @contextlib.contextmanager
    def caching(self, kind):
        """As under `--cache-lru 50` for "LRU", or `--cache-none` for "NONE"."""
        import execution

        self.forget()
        usual = self._executor
        sizes = {**usual.cache_args, "lru": 50}
        self._executor = execution.PromptExecutor(self._server, execution.CacheType[kind], sizes)
        try:
            yield
        finally:
            self._executor = usual
            gc.collect()
            self.forget()

    def fetch(self, path, body=None):
        """Calls the route's handler."""

        async def read_body():
            return body

        method = "GET" if body is None else "POST"
        handlers = {r.path: r.handler for r in self._server.routes if r.method == method}
        folder, _, name = path.rpartition("/")
        handler = handlers.get(path) or handlers[f"{folder}/{{name}}"]
        request = SimpleNamespace(json=read_body, match_info={"name": name})
        return asyncio.run(handler(request)).body

    async def _execute(self, graph):
        import execution

        job = uuid.uuid4().hex
        prompt = self._server.trigger_on_prompt({"prompt": graph.nodes})["prompt"]
        _, error, outputs, node_errors = await execution.validate_prompt(job, prompt, None)
        if error or node_errors:
            answer = {"error": error, "node_errors": node_errors}
            raise JobFailed(f"ComfyUI refused the workflow: {answer}", answer)
        self._events = []
        queue = self._server.prompt_queue
        queue.put((0, job, prompt, {}, outputs))
        _, ticket = queue.get()
        try:
            await self._executor.execute_async(prompt, job, {"client_id": job}, outputs)
        finally:
            queue.task_done(ticket, {}, None)
        return self._events

    def _note_event(self, kind, data, client=None):
        self._events.append({"type": kind, "data": data})

    def _keep_a_log(self):
        handler = logging.FileHandler(self.base / "server.log", encoding="utf-8")
        handler.setFormatter(logging.Formatter("[%(levelname)s] %(message)s"))
        logging.root.addHandler(handler)
        logging.root.setLevel(logging.INFO)
        self._stack.callback(handler.close)
        self._stack.callback(logging.root.removeHandler, handler)

    def _name_folders(self):
        import folder_paths

        for kind in ("input", "output", "temp", "user"):
            (self.base / kind).mkdir()
            getattr(folder_paths, f"set_{kind}_directory")(str(self.base / kind))
        for kind in harness.FOLDERS:
            folder_paths.folder_names_and_paths[kind][0][:] = [str(self.library.folder / kind)]
        packs = self.base / "custom_nodes"
        packs.mkdir()
        for file in (ROOT / "sharding/tools/harness/stand_ins.py", *CUSTOM_NODES):
            shutil.copy(file, packs)
        folder_paths.folder_names_and_paths["custom_nodes"][0][:] = [str(packs)]

    async def _load_nodes(self):
        import nodes
        import server

        made = server.PromptServer(asyncio.get_running_loop())
        await nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False)  # for the twins
        assert await nodes.load_custom_node(str(ROOT)), self.log()
        await nodes.init_external_custom_nodes()
        return made
