"""Patches of each kind that other packs make, for Wan. ComfyUI loads this file by path."""

import itertools
import json
import threading
import types

import comfy.ldm.modules.attention
import comfy.ldm.wan.model
import comfy.model_management
import comfy.patcher_extension
import pointer_kernels
import pointer_layers
import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy_api.torch_helpers import set_torch_compile_wrapper

PATCHES = {}
SEEN = {}
"""What a patch's node has found out, for the tests to ask."""


def patch(function):
    PATCHES[function.__name__] = function


def blocks(model):
    return model.get_model_object("diffusion_model.blocks")


def replace_in_blocks(model, part, forward):
    for index, block in enumerate(blocks(model)):
        method = types.MethodType(forward, block.get_submodule(part))
        model.add_object_patch(f"diffusion_model.blocks.{index}.{part}.forward", method)


def set_override(model, override):
    model.model_options["transformer_options"]["optimized_attention_override"] = override


def around_each_call(model, enclose):
    """`enclose` is a generator that yields once, for the call."""
    inner = model.model_options.get("model_function_wrapper")

    def wrapper(apply_model, args):
        steps = enclose(args["c"]["transformer_options"])
        next(steps)
        try:
            if inner:
                return inner(apply_model, args)
            return apply_model(args["input"], args["timestep"], **args["c"])
        finally:
            next(steps, None)

    model.set_model_unet_function_wrapper(wrapper)


def is_first_step(options):
    return bool(options["sigmas"][0] == options["sample_sigmas"][0])


def after_block(model, index, change):
    replacements = model.model_options["transformer_options"].get("patches_replace", {})
    inner = replacements.get("dit", {}).get(("double_block", index))

    def replace(args, extra):
        output = inner(args, extra) if inner else extra["original_block"](args)
        return {"img": change(output["img"])}

    model.set_model_patch_replace(replace, "dit", "double_block", index)


def with_heads_apart(kernel):
    def apart(tensor, heads):
        has_heads = tensor.ndim == 4
        return tensor.transpose(1, 2) if has_heads else tensor.view(*tensor.shape[:2], heads, -1)

    def override(_, q, k, v, heads, mask=None, **__):
        return kernel(*(apart(tensor, heads) for tensor in (q, k, v))).flatten(2)

    return override


# Patches that treat each token of each row by itself


@patch
def chunked_feed_forward(model, chunks=3):
    def in_chunks(self, x):
        self.chunks = chunks
        parts = torch.chunk(x, self.chunks, dim=1)
        return 1.1 * torch.cat([torch.nn.Sequential.forward(self, part) for part in parts], dim=1)

    replace_in_blocks(model, "ffn", in_chunks)


@patch
def negative_guidance(model):
    """It runs a layer as it is built, and tells the prompts apart by their places in the batch."""
    network = model.get_model_object("diffusion_model")
    device = comfy.model_management.get_torch_device()
    network.text_embedding.to(device)
    words = torch.linspace(-2, 2, 5 * 4096).sin().view(1, 5, 4096)
    unwanted = network.text_embedding(words.to(device))

    def attend(self, x, context, options):
        q = self.norm_q(self.q(x))
        k = self.norm_k(self.k(context))
        return optimized_attention(
            q, k, self.v(context), self.num_heads, transformer_options=options
        )

    def guided(self, x, context, transformer_options, **_):
        first = attend(self, x[:1], context[:1], transformer_options)
        away = 2 * first - attend(self, x[:1], unwanted, transformer_options)
        growth = away.norm(p=1, dim=-1, keepdim=True) / first.norm(p=1, dim=-1, keepdim=True)
        rows = [away.mul_(torch.where(growth > 1.5, 1.5 / growth, 1.0))]
        if len(x) > 1:
            rows.append(attend(self, x[1:], context[1:], transformer_options))
        return self.o(torch.cat(rows))

    replace_in_blocks(model, "cross_attn", guided)


@patch
def kernel_of_a_library(model):
    from pointer_kernels import sageattn

    @torch.compiler.disable
    def kernel(q, k, v):
        return sageattn(q, k, v, tensor_layout="NHD")

    set_override(model, with_heads_apart(kernel))


@patch
def kernel_imported_late(model):
    def kernel(q, k, v):
        from pointer_kernels import sageattn

        return sageattn(q, k, v, tensor_layout="NHD")

    set_override(model, with_heads_apart(kernel))


@patch
def kernel_with_a_window(model):
    set_override(model, with_heads_apart(lambda *qkv: pointer_kernels.windowed(*qkv, window=40)))


@patch
def kernel_with_gains(model):
    def kernel(q, k, v):
        gains = torch.linspace(0.5, 1.5, len(q) * q.shape[2]).view(len(q), -1, 1, 1)
        return pointer_kernels.with_gains(q, k, v, gains)

    set_override(model, with_heads_apart(kernel))


@patch
def by_position(model, block=1):
    def scale(x):
        ramp = torch.linspace(0.5, 1.5, x.shape[0] * x.shape[1])
        return x * ramp.view(*x.shape[:2], 1)

    after_block(model, block, scale)


# Patches that mix tokens, heads or rows


@patch
def kernel_across_heads(model):
    set_override(model, with_heads_apart(pointer_kernels.across_heads))


@patch
def kernel_across_queries(model):
    set_override(model, with_heads_apart(pointer_kernels.across_queries))


@patch
def library_in_a_block(model, block=1):
    after_block(model, block, pointer_kernels.smooth)


@patch
def class_of_a_library(model):
    after_block(model, 1, pointer_layers.Smoothing().apply)


@patch
def statistics_of_frames(model, frames=3):
    def enhanced(self, x, *args, **kwargs):
        by_frame = self.q(x).unflatten(1, (frames, -1)).transpose(1, 2)
        scores = (by_frame @ by_frame.mT / by_frame.shape[-1]).softmax(-1)
        return type(self).forward(self, x, *args, **kwargs) * (1 + scores[..., 0, 1].mean())

    replace_in_blocks(model, "self_attn", enhanced)


@patch
def mixes_later(model, dim=0, block=2, first_call=2):
    calls = itertools.count()
    after_block(
        model, block, lambda x: x + 0.3 * x.roll(1, dim) if next(calls) >= first_call else x
    )


@patch
def mixes_in_every_block(model, dim=0):
    for index in range(len(blocks(model))):
        after_block(model, index, lambda x: 0.7 * x + 0.3 * x.flip(dim))


@patch
def override_mixes_later(model, dim=0):
    def mixing(kernel, q, k, v, *args, **kwargs):
        if not is_first_step(kwargs["transformer_options"]):
            v = 0.5 * (v + v.roll(v.shape[dim] // 2, dim))
        return kernel(q, k, v, *args, **kwargs)

    set_override(model, mixing)


@patch
def own_attention_in_a_block(model):
    """The replacement hands the block a callable, as sparse attention does."""
    block = blocks(model)[1]

    def run(args, attention):
        x = args["img"]
        q, k, v = (getattr(block.self_attn, name)(block.norm1(x)) for name in "qkv")
        return {"img": x + block.self_attn.o(attention(q, k, v))}

    def strided(q, k, v):
        return optimized_attention(q, k[:, ::2], v[:, ::2], block.self_attn.num_heads)

    model.set_model_patch_replace(lambda args, _: run(args, strided), "dit", "double_block", 1)


# Changes that go around the patcher


@patch
def step_cache(model, threshold=0.0):
    """It keeps its state on the network, where its wrapper looks at it and resets it."""
    network = model.get_model_object("diffusion_model")

    def cached(self, x, t, *args, **kwargs):
        if not hasattr(self, "cache"):
            self.cache = {"skipped": [], "probe": None}
        cache = self.cache
        probe = self.blocks[0].ffn(x.flatten(1)[:, :256].repeat(1, 200).view(len(x), 200, 256))
        before = cache["probe"]
        is_near = before is not None and (probe - before).abs().mean() < threshold
        cache["skipped"].append(bool(is_near))
        if not is_near:
            cache["probe"] = probe
            cache["residual"] = type(self).forward_orig(self, x, t, *args, **kwargs) - x
        return x + cache["residual"]

    def enclose(options):
        if is_first_step(options) and hasattr(network, "cache"):
            del network.cache
        network.forward_orig = types.MethodType(cached, network)
        yield
        del network.forward_orig
        SEEN["skipped"] = list(network.cache["skipped"])

    around_each_call(model, enclose)


@patch
def forward_of_the_model(model):
    network = model.get_model_object("diffusion_model")

    def forward(x, *args, **kwargs):
        x = x + network.blocks[2].ffn(x.new_ones(1, 1, 256)).mean()
        return type(network).forward(network, x, *args, **kwargs)

    def halve(executor, *args, **kwargs):
        return executor(*args, **kwargs) / 2

    def enclose(_):
        network.forward = forward
        yield
        del network.forward

    model.add_wrapper(comfy.patcher_extension.WrappersMP.DIFFUSION_MODEL, halve)
    around_each_call(model, enclose)


@patch
def forward_of_a_class(model):
    kind = comfy.ldm.wan.model.WanSelfAttention
    original = kind.forward

    def forward(self, x, *args, **kwargs):
        return original(self, x.roll(1, 1), *args, **kwargs)

    def enclose(_):
        before = kind.forward
        kind.forward = forward
        yield
        kind.forward = before

    around_each_call(model, enclose)


@patch
def function_of_a_file(model):
    file = comfy.ldm.wan.model

    def sharper(q, *args, **kwargs):
        return optimized_attention(1.5 * q, *args, **kwargs)

    def enclose(_):
        before = file.optimized_attention
        file.optimized_attention = sharper
        yield
        file.optimized_attention = before

    around_each_call(model, enclose)


@patch
def other_classes(model):
    class Attention(comfy.ldm.wan.model.WanSelfAttention):
        def forward(self, x, *args, **kwargs):
            return self.gain * super().forward(x, *args, **kwargs)

    class Network(comfy.ldm.wan.model.WanModel):
        def forward(self, x, timestep, context, **kwargs):
            return self._forward(x, timestep, context.flip(2), **kwargs)

    model.add_object_patch("diffusion_model.blocks.1.self_attn.__class__", Attention)
    model.add_object_patch("diffusion_model.blocks.1.self_attn.gain", 2.0)
    model.add_object_patch("diffusion_model.__class__", Network)


@patch
def reads_the_embedding(model):
    """As it is built, it takes a matrix from a layer outside the blocks."""
    weight = model.get_model_object("diffusion_model.patch_embedding").weight.data
    basis = torch.linalg.qr(weight.double().flatten(1)).Q.float()
    bias = model.get_model_object("diffusion_model.patch_embedding").bias
    after_block(model, 1, lambda x: x + x @ basis @ basis.T + bias)


@patch
def writes_to_the_head(model):
    head = model.get_model_object("diffusion_model.head")

    def enclose(_):
        head.modulation.data[0, 0] += 1
        yield
        head.modulation.data[0, 0] -= 1

    around_each_call(model, enclose)


@patch
def hooks(model):
    block = blocks(model)[0]

    def before(_, args, kwargs):
        return args, {**kwargs, "context": kwargs["context"] / 2}

    def enclose(_):
        with (
            block.register_forward_pre_hook(before, with_kwargs=True),
            block.ffn[0].register_forward_hook(lambda _, __, output: output.roll(1, 1)),
        ):
            yield

    around_each_call(model, enclose)


# State


@patch
def hook_that_records(model):
    """What the hook has seen steers the next call, from ComfyUI's process."""
    seen = []
    strength = torch.zeros(())

    def record(_, __, output):
        seen.append(output)
        return output * (1 + strength)

    def enclose(options):
        if is_first_step(options):
            strength.zero_()
        with blocks(model)[1].register_forward_hook(record):
            yield
        strength.add_(seen.pop().abs().mean() / 4)

    around_each_call(model, enclose)


@patch
def shared_state(model):
    """Two patches share a table, and ComfyUI's process changes only one of them at each step."""
    table = {}

    class Reader:
        strength = 0.0

        def __call__(self, x):
            return x + self.strength * table["kept"]

    def write(x):
        table["kept"] = x
        return x

    reader = Reader()

    def enclose(options):
        reader.strength = float(options["sigmas"][0])
        yield

    after_block(model, 0, write)
    after_block(model, 2, reader)
    around_each_call(model, enclose)


@patch
def counts_calls(model):
    """The count goes on from run to run, for as long as ComfyUI keeps this node's output."""
    state = types.SimpleNamespace(calls=0)

    def scale(x):
        state.calls += 1
        return x * (1 + 0.1 * state.calls)

    after_block(model, 1, scale)


@patch
def counting_kernel(model):
    calls = 0

    def counting(kernel, q, *args, **kwargs):
        nonlocal calls
        calls += 1
        return kernel(q * (1 + calls / 50), *args, **kwargs)

    set_override(model, counting)


@patch
def makes_a_lock(model):
    locks = []

    def scale(x):
        if not locks:
            locks.append(threading.Lock())
        with locks[0]:
            return 1.2 * x

    after_block(model, 1, scale)


@patch
def with_triton(model, launches=False):
    import triton

    @triton.jit
    def nothing(pointer):
        pass

    def scale(x):
        if launches:
            nothing[(1,)]  # to call this would take a GPU
        return 1.2 * x

    after_block(model, 1, scale)


@patch
def compiles_blocks_itself(model):
    for index, block in enumerate(blocks(model)):
        model.add_object_patch(f"diffusion_model.blocks.{index}", torch.compile(block))


@patch
def compiles_the_network_itself(model):
    network = model.get_model_object("diffusion_model")
    model.add_object_patch("diffusion_model", torch.compile(network, backend="eager"))


@patch
def compiles_blocks_with_stocks_helper(model):
    keys = [f"diffusion_model.blocks.{index}" for index in range(len(blocks(model)))]
    set_torch_compile_wrapper(model, backend="eager", keys=keys)


@patch
def converts_a_layer(model):
    model.get_model_object("diffusion_model.text_embedding").double()


@patch
def loads_a_clone(model, is_changed):
    """KJNodes' override of the memory factor loads an unchanged one."""

    def wrapper(prepare, patcher, *args, **kwargs):
        clone = patcher.clone()
        if is_changed:
            key = "diffusion_model.head.head.bias"
            clone.add_patches({key: (torch.ones(clone.model.state_dict()[key].shape),)})
        return prepare(clone, *args, **kwargs)

    model.add_wrapper(comfy.patcher_extension.WrappersMP.PREPARE_SAMPLING, wrapper)


class OtherPacksPatch:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {
            "required": {"model": ("MODEL", {}), "patch": ("STRING", {}), "options": ("STRING", {})}
        }

    def run(self, model, patch, options):
        model = model.clone()
        PATCHES[patch](model, **json.loads(options))
        return (model,)


class SeenByPatch:
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"after": ("LATENT", {}), "name": ("STRING", {})}}

    def run(self, after, name):
        return ({"samples": torch.tensor(SEEN.pop(name)).float()},)


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in (OtherPacksPatch, SeenByPatch)}
