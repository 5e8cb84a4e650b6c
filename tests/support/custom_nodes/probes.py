"""Looks into, and tampers with, the workers of a test ComfyUI. `POST /probe/NAME` runs NAME."""

import asyncio
import atexit
import contextlib
import dataclasses
import functools
import gc
import importlib
import json
import os
import pkgutil
import sys
import time
from collections import Counter

import cloudpickle
import torch
import torch.distributed as dist
from aiohttp import web
from server import PromptServer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_COLLECTIVES = (
    "all_gather", "all_gather_into_tensor", "all_gather_single", "all_to_all", "all_to_all_single",
    "all_reduce", "broadcast", "scatter", "gather", "send", "recv", "batch_isend_irecv",
)  # fmt: skip
_MOVES = ("copy", "clone", "fill", "zero", "cat", "stack", "split", "chunk")


def is_narrow(value):
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.is_floating_point() and value.element_size() == 1


class NoNarrowCopies(TorchDispatchMode):
    """A device that can compute with FP8, and convert it, but not move it as it is."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a QuantizedTensor comes back with its plain tensors
        result = func(*args, **(kwargs or {}))
        if any(word in func.__name__ for word in _MOVES):
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            self.counts["copies"] += 1
            if all(map(is_narrow, tensors)) and not in_stocks_arithmetic():
                raise RuntimeError(f"{func} has no kernel for {tensors[0].dtype}")
        return result


def in_stocks_arithmetic():
    """Stock's merge computes on a working copy of one layer, as it does without us."""
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "patch_weight_to_device":
        frame = frame.f_back
    return frame is not None


def guard(worker):
    """From now on collectives take only uint8, and copies no narrow dtype."""
    counts = Counter()
    handle = worker.handle
    originals = {name: getattr(dist, name) for name in _COLLECTIVES if hasattr(dist, name)}

    shared = importlib.import_module("shardweave.sharding.parallel.shared.backend").SharedMemory

    def bytes_only(name, original):
        def collective(*args, **kwargs):
            for leaf in tree_leaves((args, kwargs)):
                tensor = leaf.tensor if isinstance(leaf, dist.P2POp) else leaf
                if isinstance(tensor, torch.Tensor) and tensor.dtype != torch.uint8:
                    raise RuntimeError(f"{name} refuses {tensor.dtype}")
            counts["collectives"] += 1
            return original(*args, **kwargs)

        return collective

    def guarded(*arguments):
        with NoNarrowCopies(counts):
            return handle(*arguments)

    vars(dist).update({name: bytes_only(name, call) for name, call in originals.items()})
    worker.guard = (counts, originals, shared, shared.post, shared.move)
    shared.post = bytes_only("shared memory", shared.post)
    shared.move = bytes_only("shared memory", shared.move)
    worker.handle = guarded


def trip_guard(worker):
    """The errors that the guards give for the ways in which F1 and F2 fail."""
    fp8 = torch.ones(4).to(torch.float8_e4m3fn)
    errors = []
    for attempt in (
        lambda: dist.broadcast(fp8, 0),
        lambda: torch._foreach_copy_([torch.empty_like(fp8)], [fp8]),
        lambda: torch.cat([fp8, fp8]),
    ):
        try:
            attempt()
        except RuntimeError as error:
            errors.append(str(error))
    return errors


def unguard(worker):
    counts, originals, shared, post, move = worker.guard
    shared.post = post
    shared.move = move
    vars(dist).update(originals)
    del worker.handle, worker.guard
    return dict(counts)


def corrupt_one_shard(worker):
    """Flips the signs of 4 KiB in the second worker's shard of one block."""
    if worker.mesh.rank == 1:
        data = worker.models[max(worker.models)].shards["blocks.1"].data
        data[len(data) // 2 :][:4096] ^= 0x80


def leave_a_stray_message(worker):
    """The first worker sends the second some bytes that it has not asked for."""
    if worker.mesh.rank == 0:
        message = torch.zeros(1001, dtype=torch.uint8)
        worker.mesh.replica_group(worker.mesh.workers).exchange({1: message}, {}).wait()


def backends(worker):
    return sorted({group.backend for group in worker.mesh._groups.values() if group.size > 1})


def has_distributed(worker):
    return dist.is_available()


def print_a_lot(worker):
    print("x" * (3 << 20), flush=True)


def count_merges(worker):
    """Stock merges, by key, since this was last called."""
    import comfy.model_patcher

    patcher = comfy.model_patcher.ModelPatcher
    if not hasattr(worker, "merges"):
        worker.merges = Counter()
        merge = patcher.patch_weight_to_device

        def counted(self, key, *args, **kwargs):
            worker.merges[key] += 1
            return merge(self, key, *args, **kwargs)

        patcher.patch_weight_to_device = counted
    counts = dict(worker.merges)
    worker.merges.clear()
    return counts


def slow_down(worker, seconds):
    """Each block then takes so much longer on each worker, or as ever for None. Gives the model
    calls that this worker has begun since the last time."""
    kind = importlib.import_module("shardweave.sharding.worker.sharded").ShardedModel
    before = kind.stop_if_cancelled
    stock = getattr(before, "stock", before)
    calls = []

    def at_each_block(model):
        if model.splitter:
            calls.extend([] if model._used else [model])
            time.sleep(seconds[worker.mesh.rank])
        stock(model)

    vars(at_each_block).update(stock=stock, calls=calls)
    kind.stop_if_cancelled = at_each_block if seconds else stock
    return len(getattr(before, "calls", ()))


def limit_memory(worker, room):
    """As on a GPU that has `room` bytes for weights, or with None, as it really is."""
    import comfy.model_management

    def free_bytes():
        held = sum(model.device_bytes for model in worker.models.values())
        return int(comfy.model_management.minimum_inference_memory()) + room - held

    vars(worker).pop("free_bytes", None)
    room = room[worker.mesh.rank] if isinstance(room, list) else room
    if room is not None:
        worker.free_bytes = free_bytes


def pinned_bytes(worker):
    return worker._ram.pinned


def weight_bytes_sent(worker):
    return worker.mesh.sent("shard")


def exchanged_bytes(worker):
    return worker.mesh.sent("tokens")


def holdings(worker):
    """The models that are loaded, and the bytes of all live tensors."""
    gc.collect()
    tensors = [o for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter)]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return {"models": sorted(worker.models), "tensor_bytes": sum(storages.values())}


def fp8_matmul(worker, ranks):
    """As with --supports-fp8-compute on those workers. Returns how its newest model multiplies."""
    import comfy.model_management

    comfy.model_management.SUPPORT_FP8_OPS = worker.mesh.rank in ranks
    return has_narrow_matmul(worker)


def has_narrow_matmul(worker):
    if worker.models:
        layer = worker.models[max(worker.models)].skeleton.network.blocks[0].ffn[0]
        return not layer._full_precision_mm


def split_reports(worker):
    """What has run in each form since this was last called, and what could not."""
    splitter = importlib.import_module("shardweave.sharding.split.splitter").Splitter
    if not hasattr(worker, "reports"):
        worker.reports = []
        run = splitter.run

        def noting(self, *arguments):
            output, report = run(self, *arguments)
            reasons = {"refusals": report.refusals, "breaks": report.breaks}
            worker.reports.append({**report.counts, **reasons})
            return output, report

        splitter.run = noting
    reports = worker.reports[:]
    worker.reports.clear()
    return reports


def kernel_calls(worker):
    """How often each of the kernel lane's entry points has run since this was last called."""
    calls = importlib.import_module("kernel_lane").CALLS
    counted = dict(calls)
    calls.clear()
    return counted


def gathers_in_blocks(worker):
    """How many there have been since this was last called, of any size and for any cause."""
    kind = importlib.import_module("shardweave.sharding.split.call").SplitCall
    if not hasattr(worker, "places"):
        worker.places = []
        add = kind._add_gather

        def noting(self, *arguments):
            worker.places.append(self.place)
            add(self, *arguments)

        kind._add_gather = noting
    count = sum(place.startswith("in ") for place in worker.places)
    worker.places.clear()
    return count


def remove_addresses(worker, kind):
    """Plants a fault that lasts until the workers restart."""
    kind = pkgutil.resolve_name(f"shardweave.sharding.{kind}")
    del kind.data_ptr, kind.__dlpack__


def overlook_kernels(worker):
    """Plants another: split tensors reach comfy-kitchen's kernels as they are."""
    patches = importlib.import_module("shardweave.sharding.monkeypatch.comfyui")
    for name in ("replacing_activated_linear", "wrapping_kernel_choice"):
        setattr(patches, name, contextlib.nullcontext)


def make_older(worker, ranks):
    """Those workers' cards lack the kernels that `releases` asks for, and Ring's."""
    sys.is_older_card = worker.mesh.rank in ranks
    calls = importlib.import_module("shardweave.sharding.split.attention_calls")
    usual = importlib.import_module("shardweave.sharding.parallel.sequence.kernels").partial_kernel
    calls.partial_kernel = (lambda *_: None) if sys.is_older_card else usual


def add_faulty_back_ends(worker):
    def doubling(graph, _):
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    def failing(*_):
        raise RuntimeError("There is no compiler here.")

    for backend in (doubling, failing):
        if backend.__name__ not in torch.compiler.list_backends():
            torch._dynamo.register_backend(backend)


def live_blocks(worker):
    gc.collect()
    return sum(type(thing).__name__ == "WanAttentionBlock" for thing in gc.get_objects())


def compiled_graphs(worker):
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def xfuser_calls(worker):
    return (
        importlib.import_module("shardweave.sharding.split.xfuser")
        .kernel_named("xfuser_sdpa")
        .calls
    )


def tried_kernels(worker):
    kernels = importlib.import_module("shardweave.sharding.parallel.sequence.kernels")
    return kernels.partial_kernel.cache_info().currsize


def on_workers(function):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        return pool().run_function(cloudpickle.dumps(function))
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def pool():
    return importlib.import_module("shardweave.nodes.runtime").RUNTIME.pool


def know_small_models(_=None):
    """ComfyUI detects some families at their real widths only. Our small files name theirs."""
    import comfy.model_detection as detection
    import comfy.supported_models

    detect = detection.detect_unet_config
    match = detection.model_config_from_unet_config

    def detect_small(state, prefix, metadata=None):
        small = (metadata or {}).get("small_model")
        if "controlnet_x_embedder.weight" in state and "txt_norm.weight" in state:  # no metadata
            sizes = {"num_attention_heads": 2, "joint_attention_dim": 64}
            return {**detect(state, prefix), **sizes}
        return json.loads(small) if small else detect(state, prefix, metadata=metadata)

    def match_small(config, *args, **kwargs):
        if family := config.pop("family", None):
            fixed = config.pop("fixed")
            found = getattr(comfy.supported_models, family)(config)
            found.unet_config.update(fixed)
            return found
        return match(config, *args, **kwargs)

    detection.detect_unet_config = detect_small
    detection.model_config_from_unet_config = match_small


def describe_machine(workers):
    inputs = importlib.import_module("shardweave.sharding.planner.inputs")
    found = workers.machine
    assert min([*found.speeds, *(link.speed for link in found.links.values())]) > 0
    assert found.python.operation_seconds > 0 and not found.python.runs_ahead
    links = dict.fromkeys(found.links, inputs.Link(1e10, 1e-6))
    if not os.environ.get("MEASURED_MACHINE"):
        workers.machine = inputs.Machine((3e10,) * len(found.speeds), links, found.workers_per_host)


@PromptServer.instance.routes.post("/speeds")
async def speeds(request):
    """As if the workers' devices were that fast."""
    pool().machine = dataclasses.replace(pool().machine, speeds=tuple(await request.json()))
    return web.json_response(None)


@PromptServer.instance.routes.post("/link")
async def link(request):
    """As if the workers' links carried that many bytes a second."""
    speed = await request.json()
    links = pool().machine.links
    links = {size: dataclasses.replace(link, speed=speed) for size, link in links.items()}
    pool().machine = dataclasses.replace(pool().machine, links=links)
    return web.json_response(None)


@PromptServer.instance.routes.post("/python")
async def python(request):
    """As if the workers' Python took that many seconds for an operation. At first it takes none,
    so that the planner splits even the smallest model, and traces nothing."""
    inputs = importlib.import_module("shardweave.sharding.planner.inputs")
    cost = inputs.PythonCost(await request.json(), runs_ahead=False)
    pool().machine = dataclasses.replace(pool().machine, python=cost)
    return web.json_response(None)


@PromptServer.instance.routes.post("/names")
async def names(request):
    """As if the workers' devices were those models of card."""
    for worker, name in zip(pool().workers, await request.json(), strict=True):
        worker.name = name
    return web.json_response(None)


def prepare_every_pool(prompt):
    """In all tests, workers know the small models. The planner is told of an idle machine, since a
    busy one's figures are noise."""
    if "ensure" not in vars(pool()):
        gc.freeze()  # ComfyUI collects after every job, which takes longer than most of ours
        ensure = pool().ensure
        prepared = set()

        def ensure_prepared(*arguments):
            ensure(*arguments)
            if pool().generation not in prepared:
                on_workers(know_small_models)
                small_parts = next(m for n, m in sys.modules.items() if n.endswith("small_parts"))
                pool().run_function(small_parts.pickled())
                describe_machine(pool())
                prepared.add(pool().generation)

        pool().ensure = ensure_prepared
    return prompt


@PromptServer.instance.routes.post("/probe/{name}")
async def probe(request):
    function = functools.partial(globals()[request.match_info["name"]], **await request.json())
    return web.json_response(on_workers(function))


@PromptServer.instance.routes.post("/miss_flags")
async def miss_flags(request):
    """From the next job on, the queue sleeps through flags, as through one set while it tidies."""
    queue = PromptServer.instance.prompt_queue
    if (await request.json())["miss"]:
        queue.get = lambda timeout: type(queue).get(queue)
    else:
        del queue.get
    return web.json_response(None)


@PromptServer.instance.routes.post("/make_room")
async def make_room(request):
    """What ComfyUI does on a GPU before it loads a VAE or a text encoder."""
    import comfy.model_management as memory

    cpu = torch.device("cpu")
    real = memory.get_free_memory

    def free(device=None, torch_free_too=False):
        return (0, 0) if torch_free_too else 0

    memory.get_free_memory = free
    try:
        memory.free_memory((await request.json())["bytes"], cpu)
    finally:
        memory.get_free_memory = real
    return web.json_response(None)


@PromptServer.instance.routes.post("/set")
async def set_attribute(request):
    """Sets `module:attribute.attribute` here, if a value is given. Answers with its old one."""
    body = await request.json()
    module, _, path = body["name"].partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    before = getattr(owner, name)
    setattr(owner, name, body.get("value", before))
    return web.json_response(before)


@PromptServer.instance.routes.post("/execv")
async def execv(_):
    """As ComfyUI-Manager restarts ComfyUI: the pid lives on, and no exit handler runs."""
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    asyncio.get_running_loop().call_later(0.1, os.execv, sys.executable, command)
    return web.json_response(None)


@PromptServer.instance.routes.post("/fork")
async def fork(request):
    """As a pack with a process pool does. A child that `exits` runs Python's exit handlers."""
    exits = (await request.json())["exits"]
    if pid := os.fork():
        if exits:
            os.waitpid(pid, 0)
        return web.json_response(pid)
    if exits:
        atexit._run_exitfuncs()
    else:
        time.sleep(600)
    os._exit(0)


@PromptServer.instance.routes.get("/routes")
async def routes(_):
    table = PromptServer.instance.routes
    return web.json_response([f"{route.method} {route.path}" for route in table])


@PromptServer.instance.routes.get("/ram")
async def ram(_):
    """In all and free, as ComfyUI counts them."""
    import comfy.model_management as memory

    return web.json_response([memory.total_ram * 2**20, memory.get_free_memory()])


@PromptServer.instance.routes.post("/trim")
async def trim(_):
    importlib.import_module("shardweave.sharding.tensors.heap").trim()
    return web.json_response(None)


@PromptServer.instance.routes.get("/families")
async def families(_):
    import comfy.supported_models

    return web.json_response([kind.__name__ for kind in comfy.supported_models.models])


@PromptServer.instance.routes.get("/host")
async def host(_):
    """What this process has imported, and the bytes of each of our models that it holds."""
    import comfy.model_management

    sizes = [
        [patcher.loaded_size(), patcher.model_size()]
        for patcher in comfy.model_management.loaded_models()
    ]
    remote = importlib.import_module("shardweave.sharding.host.remote").Remote
    take_apart = importlib.import_module("shardweave.sharding.tensors.weights").take_apart

    def in_memory(part):
        return type(part).__name__ != "Deferred" or part.notes.memory is not None

    def bytes_in(weights):
        parts = (part for slot in weights.slots.values() for part in take_apart(slot.get())[1])
        return sum(part.nbytes for part in parts if in_memory(part))

    remotes = (each for each in gc.get_objects() if issubclass(type(each), remote))
    held = [bytes_in(each.file_weights) for each in remotes if each.weights.is_loaded]
    return web.json_response({"ray": "ray" in sys.modules, "held": held, "sizes": sizes})


know_small_models()
PromptServer.instance.add_on_prompt_handler(prepare_every_pool)
NODE_CLASS_MAPPINGS = {}
