"""Each internal of ComfyUI and comfy-kitchen that we replace, and why no public hook will do."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import comfy.cli_args
import comfy.ldm.lightricks.vae.causal_video_autoencoder as ltx_vae
import comfy.ldm.modules.attention
import comfy.lora
import comfy.memory_management
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.quant_ops
import comfy.sampler_helpers
import comfy.samplers
import comfy.sd
import comfy.utils
import torch
from comfy_execution.utils import CurrentNodeContext

from . import Around, on_instance, overridden, wrap, wrap_once

Patch = AbstractContextManager[object]

_FORMAT_CHECK = re.compile(r"supports_(\w+)_compute")

MAY_RECORD_ALLOCATIONS = ContextVar("shardweave_may_record_allocations", default=True)
"""See `limit_allocation_graphs`."""

# Where a model's use begins and ends. These stay in place from the first job that needs them.


def wrap_samplers(sample: Around, outer_sample: Around) -> None:
    """Both methods, since a guider's subclass may prepare a second model between them. A patcher's
    own wrappers would not do: they miss a model that another model's sampler prepares."""
    wrap_once(comfy.samplers.CFGGuider, "sample", sample)
    wrap_once(comfy.samplers.CFGGuider, "outer_sample", outer_sample)


def wrap_prepare_sampling(around: Around) -> None:
    """It is the last place before a sampler loads its model, and it sees the ControlNets."""
    wrap_once(comfy.sampler_helpers, "prepare_sampling", around)


def wrap_text_encoding(around: Around) -> None:
    """`CLIP` has no hook around the methods that compute."""
    for method in ("encode_from_tokens", "encode_from_tokens_scheduled", "generate"):
        wrap_once(comfy.sd.CLIP, method, around)


def wrap_vae_coding(around: Around) -> None:
    """`VAE` has no hook around the methods that compute."""
    for method in ("decode", "encode", "decode_tiled", "encode_tiled"):
        wrap_once(comfy.sd.VAE, method, around)


def wrap_tiled_scale(around: Around) -> None:
    """Stock's upscale node calls its model only through this, and has no hook."""
    wrap_once(comfy.utils, "tiled_scale", around)


def wrap_load_models_gpu(around: Around) -> None:
    """Every model is loaded through it, so a borrowed one is sent to the workers from here."""
    wrap_once(comfy.model_management, "load_models_gpu", around)


def wrap_unload_all_models(around: Around) -> None:
    """*Unload models* calls it. By itself it reaches only the models that are on a GPU, and tells
    them the same as when one must make room."""
    wrap_once(comfy.model_management, "unload_all_models", around)


def wrap_patcher_load(around: Around) -> None:
    """A node that calls `patch_model` loads the weights without `load_models_gpu`."""
    wrap_once(comfy.model_patcher.ModelPatcher, "load", around)
    wrap_once(comfy.model_patcher.ModelPatcherDynamic, "load", around)


def wrap_patcher_clone(around: Around) -> None:
    """A clone for another device gets a new `backup`, which is where we keep a model's loan."""
    wrap_once(comfy.model_patcher.ModelPatcher, "clone", around)


def wrap_patcher_save(around: Around) -> None:
    """Stock merges LoRAs as it saves each weight, but only into ordinary tensors."""
    wrap_once(comfy.model_patcher.ModelPatcher, "model_state_dict_for_saving", around)


def wrap_node_exit(around: Around) -> None:
    """ComfyUI has no callback for the moment when the executing node returns."""
    wrap_once(CurrentNodeContext, "__exit__", around)


def wrap_node_picker(around: Around) -> None:
    """Only this list knows which nodes are yet to run, and the executor gives it to nobody."""
    pending = importlib.import_module("comfy_execution.graph").ExecutionList
    wrap_once(pending, "stage_node_execution", around)


def limit_allocation_graphs() -> None:
    """After 0.33, a model's `forward` may record its allocations, to replay them at the next step.
    Ours differ from step to step, since we plan and evict in there. And each thread gets a graph,
    which only ComfyUI's own thread frees. Its flag against that is for the whole process."""

    def around(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return MAY_RECORD_ALLOCATIONS.get() and stock(*args, **kwargs)

    prefetch = sys.modules.get("comfy.model_prefetch")
    if hasattr(prefetch, "malloc_graph_enabled"):
        wrap_once(prefetch, "malloc_graph_enabled", around)


def wrap_jobs(executor: type, around: Around) -> None:
    """Only the executor knows the nodes' cached outputs, and no callback gives it to a pack."""
    wrap_once(executor, "execute_async", around)


def wrap_node_turns(execute: Around, call: Around) -> None:
    """The first sees the cache, and the second a node's real inputs. A cache provider would not do
    to hand over an early result: it is asked as the job starts, before those inputs exist."""
    execution = importlib.import_module("execution")
    wrap_once(execution, "execute", execute)
    wrap_once(execution, "get_output_data", call)


def wrap_cache_reset(around: Around) -> None:
    """*Free model and node cache* tells no pack, and early results would keep the models alive."""
    wrap_once(importlib.import_module("execution").PromptExecutor, "reset", around)


def wrap_queue_changes(server: type, around: Around) -> None:
    """The queue tells only the server when a job has been deleted, or has ended."""
    wrap_once(server, "queue_updated", around)


# Where a model is read and built. These stay in place too.


def wrap_model_builder(name: str, around: Around, is_a_packs: Callable[[str], bool]) -> None:
    """All loaders end in a few functions of `comfy.sd`. Each worker repeats the call made here.
    A pack's module that has imported the function by name gets ours too."""
    before = getattr(comfy.sd, name)
    wrap_once(comfy.sd, name, around)
    if (ours := getattr(comfy.sd, name)) is not before:
        for variables in [vars(sys.modules[each]) for each in filter(is_a_packs, [*sys.modules])]:
            variables.update({key: ours for key, value in variables.items() if value is before})


def wrap_vae_builder(around: Around) -> None:
    """A VAE is built by its constructor alone, and each worker repeats that call."""
    wrap_once(comfy.sd.VAE, "__init__", around)


def wrap_file_reader(around: Around) -> None:
    """Stock's function reads all of a file into RAM, cannot read GGUF, and gives tensors that do
    not tell their file."""
    wrap_once(comfy.utils, "load_torch_file", around)


def wrap_file_finder(around: Around) -> None:
    """A loader that reads its file in a way of its own still asks here where that is."""
    wrap_once(importlib.import_module("folder_paths"), "get_full_path", around)


# While one of stock's loaders runs.


def mapping_torch_files(is_on: bool) -> Patch:
    """`load_torch_file` takes this from a flag of the process, and we choose for each file."""
    return overridden(comfy.utils, MMAP_TORCH_FILES=is_on)


def keeping_models_in_ram() -> Patch:
    """Loaders put a model on the GPU at once where it fits, or with `--highvram`."""
    choices = (
        "unet_inital_load_device",
        "unet_offload_device",
        "text_encoder_initial_device",
        "text_encoder_offload_device",
        "vae_offload_device",
    )
    in_ram = dict.fromkeys(choices, lambda *_, **__: torch.device("cpu"))
    return overridden(comfy.model_management, load_models_gpu=lambda *_, **__: None, **in_ram)


def wrapping_noise_schedule(around: Around) -> Patch:
    """A noise schedule is no weight, and must be computed at once. Stable Cascade's is filled one
    number at a time, which would leave 10,000 deferred writes to replay."""
    return wrap(comfy.model_base, "model_sampling", around)


def judging_the_disk_by(paths: Callable[[], list[str]]) -> Patch:
    """To learn how fast the disk is, loaders after 0.30 ask each tensor's storage for its file.
    That would read all deferred tensors into memory."""
    storage: Any = sys.modules.get("comfy.storage")
    if not hasattr(storage, "state_dict_fast_disk"):
        return nullcontext()
    return overridden(storage, state_dict_fast_disk=lambda _: storage.model_fast_disk(paths()))


@contextmanager
def without_dynamic_vram(lazy_layers: bool = False) -> Iterator[None]:
    """With it, layers would keep the file's dtype until stock's patcher loads them. `lazy_layers`
    keep it for good, as in the second copy that stock loads for hooks and for compiling."""
    with (
        overridden(comfy.memory_management, aimdo_enabled=lazy_layers),
        overridden(comfy.model_patcher, CoreModelPatcher=comfy.model_patcher.ModelPatcher),
    ):
        yield


def without_fp8_flags() -> Patch:
    """These flags win over a loader's arguments, and would round a GGUF file's weights again."""
    flags = ("fp8_e4m3fn_unet", "fp8_e5m2_unet", "fp8_e8m0fnu_unet")
    return overridden(comfy.cli_args.args, **dict.fromkeys(flags, False))


def format_checks() -> dict[str, str]:
    """For each narrow format, the function by which ComfyUI decides whether to multiply in it."""
    matches = map(_FORMAT_CHECK.fullmatch, vars(comfy.model_management))
    return {match[1]: match[0] for match in matches if match}


def multiplying_only_in(formats: Collection[str]) -> Patch:
    """A loader asks its own card which narrow formats it multiplies in. All workers must build the
    same layers, so the weakest card decides."""
    unused = [function for name, function in format_checks().items() if name not in formats]
    return overridden(comfy.model_management, **dict.fromkeys(unused, lambda *_: False))


def building_text_encoders_as(kind: type) -> Patch:
    """`CLIP` always builds a tokenizer, which is slow, and a worker is sent only tokens."""
    return overridden(comfy.sd, CLIP=kind)


def choosing_vae_dtype_with(function: Callable[..., torch.dtype]) -> Patch:
    """The doctor needs a float32 VAE for reference, and `--fp32-vae` would take a restart."""
    return overridden(comfy.model_management, vae_dtype=function)


# Memory.


def adjust_free_memory(adjust: Callable[[torch.device, Any, Any], Iterable[Any]]) -> ExitStack:
    """`adjust` is given a device, its free bytes, and those of them in torch's cache. It returns
    the two numbers that ComfyUI is to see. This lasts until the result is closed.

    ComfyUI evicts by these numbers, which on some devices leave out other processes. And models
    choose their chunks and caches by them, which all workers must choose alike.
    """

    def around(stock: Callable[..., Any], dev: Any = None, torch_free_too: bool = False) -> Any:
        device = comfy.model_management.get_torch_device() if dev is None else dev
        free, in_torch = adjust(device, *stock(device, torch_free_too=True))
        return (free, in_torch) if torch_free_too else free

    return wrap(comfy.model_management, "get_free_memory", around)


def wrapping_pin_budget(around: Around) -> Patch:
    """A model may keep a cache only if it can pin it, and all workers must decide alike."""
    if not hasattr(comfy.model_management, "ensure_pin_budget"):
        return nullcontext()
    return wrap(comfy.model_management, "ensure_pin_budget", around)


def never_evicting(loaded_models: list[Any]) -> Patch:
    """`load_models_gpu` makes room by its estimate for one card, and cannot be told to spare any
    model."""
    sparing = functools.partial(comfy.model_management.free_memory, keep_loaded=loaded_models)
    return overridden(comfy.model_management, free_memory=sparing)


def count_as_pinned(more_bytes: int) -> None:
    """ComfyUI caps the RAM that it pins, but counts only its own process, and not the workers."""
    comfy.model_management.TOTAL_PINNED_MEMORY += more_bytes


def without_pinning() -> Patch:
    """On a worker, a patch's cache would never be unpinned: its node cleans up in ComfyUI."""
    return overridden(comfy.model_management, MAX_PINNED_MEMORY=-1)


# While a model computes.


def reporting_progress_to(hook: Callable[..., None] | None) -> Patch:
    """Each progress bar takes the process's one hook as it is made, and has no parameter for it."""
    return overridden(comfy.utils, PROGRESS_BAR_HOOK=hook)


def without_console_bars() -> Patch:
    """Each sampler node reads this flag, and has no input for it."""
    return overridden(comfy.utils, PROGRESS_BAR_ENABLED=False)


def merging_with_originals(weights: Mapping[str, Any]) -> Patch:
    """A hook's patch may need the unpatched weight, which `patch_weight_to_device` does not pass
    on. Stock's own merge for hooks does, but it writes in place, which quantized layers refuse."""
    calculate = functools.partial(comfy.lora.calculate_weight, original_weights=weights)
    return overridden(comfy.lora, calculate_weight=calculate)


def wrapping_kernel_choice(around: Around) -> Patch:
    """Some of comfy-kitchen's functions, such as the int8 matmul, call a back end without torch's
    dispatcher, so a tensor subclass never sees them. All ask its registry for the kernel first."""
    registry = comfy.quant_ops.ck.registry
    choose = functools.partial(around, registry.get_implementation)
    return on_instance(registry, get_implementation=choose)


def wrapping_chunked_attention(around: Around) -> Patch:
    """This kernel of comfy-kitchen's gets its tensors from a generator, and is in no registry."""
    kitchen = comfy.quant_ops.ck
    if not hasattr(kitchen, "sol_attn_chunked"):
        return nullcontext()
    return overridden(kitchen, sol_attn_chunked=functools.partial(around, kitchen.sol_attn_chunked))


@contextmanager
def wrapping_vae_attention(modules: Iterable[torch.nn.Module], around: Around) -> Iterator[None]:
    """A strip of a picture must attend to all of it. Each attention layer of a VAE holds its own
    kernel, and `optimized_attention_override` does not reach that."""
    with ExitStack() as stack:
        for module in [each for each in modules if "optimized_attention" in each.__dict__]:
            if kernel := module.optimized_attention:
                attend = functools.partial(around, kernel)
                stack.enter_context(overridden(module, optimized_attention=attend))
        yield


@contextmanager
def wrapping_vae_bands(
    modules: Iterable[torch.nn.Module], adapt: Callable[[Any, torch.Tensor, int, int], Any]
) -> Iterator[None]:
    """After 0.33, Qwen-Image 2.1's VAE saves memory with `strip_apply`, which calls a function on
    bands of the picture. A band at a strip's edge needs the neighbour's pixels, so `adapt` is given
    the function, the input, the halo and the scale, and returns the function to call."""

    def around(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        given["fn"] = adapt(given["fn"], given["x"], given["halo"], given["scale"])
        return stock(*call.args, **call.kwargs)

    with ExitStack() as stack:
        for file in _files_of(modules):
            if hasattr(file, "strip_apply"):
                stack.enter_context(wrap(file, "strip_apply", around))
        yield


@contextmanager
def wrapping_fused_vae_layers(
    modules: Iterable[torch.nn.Module], bands: Around, statistics: Around, norm_and_pad: Around
) -> Iterator[None]:
    """After 0.33, FLUX.2's VAE takes a convolution's input in bands, which comfy-kitchen's kernels
    normalize and pad. Those must see beyond a strip, and they call none of torch's functions."""
    kitchen = getattr(comfy.quant_ops, "ck", None)
    places = [
        (kitchen, "group_norm_stats3d", statistics),
        (kitchen, "group_norm_silu_pad3d", norm_and_pad),
        *((f, name, bands) for f in _files_of(modules) for name in ("strip_conv", "strip_down")),
    ]
    with ExitStack() as stack:
        for owner, name, around in places:
            if hasattr(owner, name):
                stack.enter_context(wrap(owner, name, around))
        yield


def _files_of(modules: Iterable[torch.nn.Module]) -> set[Any]:
    return {sys.modules.get(kind.__module__) for kind in set(map(type, modules))}


def chunking_ltx_vae_by(size: int) -> Patch:
    """LTX's VAE cuts time into chunks of so many bytes, which it takes from the card's size. All
    workers must cut at the same frames."""
    return overridden(ltx_vae, get_max_chunk_size=lambda _: size)


def attention_functions() -> list[tuple[dict[str, Any], str, Any]]:
    """Each of ComfyUI's attention functions, with each file that has imported it and its name."""
    wrapper = comfy.ldm.modules.attention.wrap_attn(print).__code__
    files = (vars(m) for name, m in list(sys.modules.items()) if name.startswith("comfy."))
    return [
        (variables, name, value)
        for variables in files
        for name, value in variables.items()
        if type(value) is FunctionType and value.__code__ is wrapper
    ]


@contextmanager
def replacing_attention(
    places: Sequence[tuple[dict[str, Any], str, Any]], stand_ins: Mapping[Any, Any]
) -> Iterator[None]:
    """Attention must reach the exchange. ComfyUI's own hook, `optimized_attention_override`, would
    not do: some models pass it no options, and setting it turns off a file's own kernel."""
    for variables, name, function in places:
        variables[name] = stand_ins[function]
    try:
        yield
    finally:
        for variables, name, function in places:
            variables[name] = function


def replacing_activated_linear(stand_in: Callable[..., Any]) -> Patch:
    """After 0.24, this function runs an activation and the layer after it. It may hand the layer's
    weight to a kernel that takes pointers, and never call the layer."""
    if not hasattr(comfy.ops, "linear_input_act"):
        return nullcontext()
    return overridden(comfy.ops, linear_input_act=stand_in)


@contextmanager
def replacing_linear_forwards(stand_ins: Mapping[type, Any]) -> Iterator[None]:
    """A linear layer must get a worker's own tokens as an ordinary tensor, since its kernels may
    take pointers. A hook would miss a model or a patch that calls the layer's `forward`."""
    before = {kind: vars(kind)["forward"] for kind in stand_ins}
    for kind, stand_in in stand_ins.items():
        kind.forward = stand_in  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for kind, forward in before.items():
            kind.forward = forward  # type: ignore[attr-defined]
