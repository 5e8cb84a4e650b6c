"""A custom node whose functions run on the workers. Each yields claims, and whether they hold."""

import functools
import math
import os
import runpy
import sys
from importlib import import_module

import cloudpickle
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

EXCHANGES = runpy.run_path(os.path.join(os.path.dirname(__file__), "gpu_exchanges.py"))["PROBES"]
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def part(name):
    """The pack may load after this file."""
    return import_module(f"shardweave.sharding.{name}")


def pool():
    return import_module("shardweave.nodes.runtime").RUNTIME.pool


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def back_end_alone(worker):
    """A pool of one starts no back end. This does, so that a single card runs real NCCL."""
    device = worker.device
    backend = worker.mesh.torch_backend
    if worker.mesh.staged:
        yield "This torch has no back end for the device, so there is none to test.", True
        return
    handles = part("parallel.torch_backend").start(backend, dist.HashStore(), rank=0, workers=1)
    try:
        weights, tokens = (part("parallel.group").Group(handle, device) for handle in handles)
        sent = noise(2 << 20, seed=0).to(device).view(torch.float8_e4m3fn)
        places = torch.zeros(2, len(sent), dtype=torch.uint8, device=device)
        in_flight = [weights.all_gather(places[0], sent)]
        if backend == "nccl":  # the others cannot send to themselves
            in_flight.append(tokens.exchange({0: sent}, {0: places[1]}))
        else:
            in_flight.append(tokens.all_gather(places[1], sent))
        for pending in in_flight:
            pending.wait()
        right = bool((places == sent.view(torch.uint8)).all())
        yield f"Both lanes carry FP8 at once, in {len(set(handles))} groups of {backend}.", right
        [gathered] = part("parallel.collectives").all_gather(sent)
        right = torch.equal(gathered.view(torch.uint8), sent.view(torch.uint8))
        yield f"The public all-gather carries FP8 over {backend}.", right
    finally:
        part("parallel.torch_backend").stop()


def ring_kernels(worker):
    """At a length that takes several of a kernel's tiles, unlike the trial at start-up."""
    kernels = part("parallel.sequence.kernels")
    device = worker.device
    for dtype in FLOATS:
        for width in (64, 128):
            case = f"{dtype}, heads of {width}"
            if kernel := kernels.partial_kernel(device, dtype, width):
                right = kernels.is_right(kernel, device, dtype, width, keys=531)
                yield f"{case}: {kernel.__name__} is right.", right
            else:
                # Every NVIDIA card that torch runs on has the memory-efficient kernel in these two.
                nvidia = device.type == "cuda" and not torch.version.hip
                needed = nvidia and dtype != torch.bfloat16
                yield f"{case}: Ring may do without a kernel here, and does.", not needed


def split_attention(worker):
    """Ulysses and Ring, on enough tokens that a transfer is in flight while a kernel runs."""
    device = worker.device
    count = worker.mesh.workers
    tokens, heads = (131, 2 * count) if device.type == "cpu" else (4099, 24)
    kernels = part("parallel.sequence.kernels")
    degrees = part("layout").Degrees

    def distance(result, exact):
        return float((result.float() - exact).norm() / exact.norm())

    for dtype in FLOATS:
        whole = noise(3, 1, heads, tokens, 128, seed=1).to(device, dtype)
        exact = scaled_dot_product_attention(*whole.float())
        # Ring rounds each part, and then their sum.
        bound = max(2 * distance(scaled_dot_product_attention(*whole), exact), 1e-4)
        kernel = kernels.partial_kernel(device, dtype, 128)
        for name, split in (("Ulysses", degrees(1, 1, count)), ("Ring", degrees(1, count, 1))):
            groups = worker.mesh.token_groups(split)
            partition = part("parallel.sequence.partition").Partition((tokens,), groups.shares)
            own = functools.partial(partition.take, worker=groups.tokens.rank, dim=2)
            result = part("parallel.sequence.attention").split_attention(
                *map(own, whole),
                partition,
                groups,
                scaled_dot_product_attention,
                partial=kernel and functools.partial(kernel, scale=None),
            )
            found = distance(result, own(exact))
            yield f"{name} in {dtype} is {found:.1e} from fp32, under {bound:.1e}.", found < bound


def streams(worker):
    """Reads each block as soon as it is handed over, which shows a missing wait, and again after
    slow kernels, which shows a buffer that is reused too early. Nothing waits for the device."""
    device = worker.device
    weights = part("tensors.weights")
    size, side = (1 << 16, 64) if device.type == "cpu" else (64 << 20, 4096)
    group = worker.mesh.shard_group(worker.mesh.workers)
    matrix = noise(side, side, seed=2).to(device)
    # Only a copy from pinned RAM runs beside the kernels, and so could race with them.
    ram = part("tensors.pinned").PinnedRam(device, limit=math.inf)
    for offloaded in (True, False) if group.size > 1 else (True,):
        blocks = []
        for number in range(1, 7):
            module = torch.nn.Module()
            module.register_buffer("data", torch.full([size], number, dtype=torch.uint8))
            [slot] = weights.slots_of(module).values()
            placed = {slot: weights.Weight.of(slot.get())}
            slot.clear()
            shard = part("parallel.fsdp.shard").Shard(placed, group, offloaded, ram=ram)
            blocks.append((number, module, shard))
        prefetcher = part("parallel.fsdp.prefetch").Prefetcher([shard for _, _, shard in blocks])
        readings = []
        for slow in (False, True, True):
            with prefetcher.running(in_step=True):
                for number, module, shard in blocks:
                    prefetcher.use(shard)
                    readings.append((module.data == number).all())
                    for _ in range(8 if slow else 0):
                        torch.mm(matrix, matrix)
                    readings.append((module.data == number).all())
        right = bool(torch.stack(readings).all())
        prefetcher.close()
        if offloaded:
            yield "Offloaded blocks are pinned.", ram.pinned > 0
        source = "RAM" if offloaded else "the other workers"
        yield f"Blocks from {source} are whole from their first kernel to their last.", right


def stage(backend):
    """The next workers may share a card, which users' may not. Under `auto` they try NCCL, and
    otherwise torch's back end is staged through RAM."""
    pool().close()
    os.environ["SHARDWEAVE_STAGE_THROUGH_CPU"] = "0" if backend == "auto" else "1"
    os.environ["SHARDWEAVE_BACKEND"] = backend
    part("host.kept_checks")._machine.cache_clear()  # as in a ComfyUI that has started with those
    pool().fallbacks.clear()
    part("host.machine").parse_devices = lambda text, *_: tuple(text.split(","))


def split_layers():
    """From now on the planner sends the fewest bytes, and shares every layer that it can."""
    vars(part("planner.costs")).update(_CONTENTION=1e6, _SHARING_MARGIN=0)
    part("planner.search").TIE = 1


def no_encoder_fits():
    part("models.text_encoder.remote").RemoteEncoder._fits = lambda *_: False


def on_workers(probe):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        function = cloudpickle.dumps(lambda worker: list(probe(worker)))
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    return pool().run_function(function, limit=120)


QUESTIONS = {
    "split_layers": split_layers,
    "no_encoder_fits": no_encoder_fits,
    **{
        f"stage_{name}": functools.partial(stage, name)
        for name in ("auto", "shared_memory", "torch")
    },
    **{
        probe.__name__: functools.partial(on_workers, probe)
        for probe in (back_end_alone, ring_kernels, split_attention, streams, *EXCHANGES)
    },
}


class GpuProbe:
    RETURN_TYPES = ()
    FUNCTION = "answer"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict.fromkeys(("question", "nonce"), ("STRING", {}))}

    def answer(self, question, nonce):
        return {"ui": {"answer": [QUESTIONS[question]()]}}


NODE_CLASS_MAPPINGS = {"GpuProbe": GpuProbe}
