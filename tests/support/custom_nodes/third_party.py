"""Nodes that patch a model in the ways that other packs do. ComfyUI loads this file by path."""

import copy
import json
import os
import shutil
import sys
import threading
import time
import types
from pathlib import Path
from unittest import mock

import comfy.ldm.modules.attention
import comfy.memory_management
import comfy.model_patcher
import comfy.ops
import comfy.patcher_extension
import comfy.samplers
import folder_paths
import nodes
import torch

PATCHES = {}


def patch(function):
    PATCHES[function.__name__] = function


def set_override(model, override):
    model.model_options["transformer_options"]["optimized_attention_override"] = override


def blur(tokens):
    """Mixes each token with its neighbour, and so shows any that are missing or out of order."""
    return 0.7 * tokens + 0.3 * tokens.roll(1, -2)


@patch
def sage(model):
    """Like SageAttention, it centres the keys over the whole sequence and rounds them."""

    def attention_sage(func, q, k, v, *args, **kwargs):
        k = k - k.mean(-2, keepdim=True)
        kernel = comfy.ldm.modules.attention.attention_pytorch.__wrapped__
        return kernel(q, k + 0.2 * torch.sin(3 * k), v, *args, **kwargs)

    set_override(model, attention_sage)


@patch
def attention_by_position(model):
    set_override(model, lambda func, q, k, v, *a, **kw: func(q * ramp(q), k, blur(v), *a, **kw))


def ramp(tokens):
    return torch.linspace(0.5, 1.5, tokens.shape[-2]).unsqueeze(-1)


@patch
def block_forward(model):
    block = model.get_model_object("diffusion_model.blocks.1")

    def forward(self, x, *args, **kwargs):
        return blur(type(self).forward(self, x, *args, **kwargs))

    model.add_object_patch("diffusion_model.blocks.1.forward", types.MethodType(forward, block))


@patch
def layer_in_every_block(model):
    for index, block in enumerate(model.get_model_object("diffusion_model.blocks")):
        path = f"diffusion_model.blocks.{index}.ffn.forward"
        model.add_object_patch(path, lambda x, ffn=block.ffn: blur(type(ffn).forward(ffn, x)))


@patch
def needs_10_gib_a_row(model):
    """By ComfyUI's estimate, for the tests' usual latent."""
    row = model.model.memory_required([1, 16, 3, 18, 14])
    model.model.memory_usage_factor *= (10 << 30) / row


@patch
def text_on_the_host(model):
    """As third-party NAG does, it embeds a prompt with the model's own layer in this process."""
    comfy.model_management.load_models_gpu([model.parent])
    text = model.model.diffusion_model.text_embedding(torch.ones(1, 1, 4096))

    def replace(args, extra):
        return extra["original_block"]({**args, "txt": args["txt"] + text})

    model.set_model_patch_replace(replace, "dit", "double_block", 0)


@patch
def between_blocks(model):
    def replace(args, extra):
        out = extra["original_block"](args)
        return {**out, "img": blur(out["img"])}

    model.set_model_patch_replace(replace, "dit", "double_block", 1)


@patch
def block_twice(model):
    """Runs an earlier block again, which sends the gathers round once more."""
    network = model.get_model_object("diffusion_model")

    def replace(args, extra):
        x = extra["original_block"](args)["img"]
        return {"img": network.blocks[0](x, args["vec"], args["pe"], args["txt"])}

    model.set_model_patch_replace(replace, "dit", "double_block", 2)


@patch
def noise_and_state(model):
    """Draws from the global generator, and counts its calls."""
    calls = []

    def replace(args, extra):
        calls.append(None)
        img = args["img"] + 0.1 * len(calls) * torch.randn_like(args["img"])
        return extra["original_block"]({**args, "img": img})

    model.set_model_patch_replace(replace, "dit", "double_block", 0)


@patch
def swapped_forward_orig(model):
    network = model.get_model_object("diffusion_model")

    def forward_orig(self, x, *args, **kwargs):
        return type(self).forward_orig(self, x * 0.9, *args, **kwargs)

    model.add_object_patch("diffusion_model.forward_orig", types.MethodType(forward_orig, network))


@patch
def chooses_a_kernel(model):
    """As upstream applies a LoRA's `.config` keys. It needs `releases.CHOSEN_KERNELS`."""
    choice = comfy.ldm.modules.attention.KernelChoice()
    choice.function = comfy.ldm.modules.attention.centred_keys
    model.add_object_patch("diffusion_model.blocks.1.self_attn.choice", choice)


@patch
def keeps_tokens_for_attention(model):
    kept = []

    def keep(args, extra):
        kept[:] = [args["img"]]
        return extra["original_block"](args)

    def override(func, q, *args, **kwargs):
        return func(q * (2 + kept[0].mean()) if kept else q, *args, **kwargs)

    model.set_model_patch_replace(keep, "dit", "double_block", 1)
    set_override(model, override)


@patch
def keeps_tokens_for_a_weight(model):
    kept = []

    def keep(args, extra):
        kept[:] = [args["img"]]
        return extra["original_block"](args)

    model.set_model_patch_replace(keep, "dit", "double_block", 1)
    model.add_weight_wrapper("diffusion_model.blocks.1.ffn.0.weight", lambda w: w * kept[0].mean())


@patch
def replaces_a_weight_directly(model):
    head = model.get_model_object("diffusion_model.head")

    def wrapper(apply_model, args):
        before = head.modulation
        head.modulation = torch.nn.Parameter(torch.ones(before.shape))
        try:
            return apply_model(args["input"], args["timestep"], **args["c"])
        finally:
            head.modulation = before

    model.set_model_unet_function_wrapper(wrapper)


@patch
def copies_deeply(model):
    network = copy.deepcopy(model.model.diffusion_model)  # stock cannot copy the model around it
    network.blocks[0].modulation.data.zero_()
    model.add_object_patch("diffusion_model", network)


@patch
def weight_function(model):
    model.add_weight_wrapper("diffusion_model.blocks.0.ffn.0.weight", lambda weight: weight * 0.5)


@patch
def teacache(model):
    """Swaps `forward_orig` for the length of each call, behind the patcher's back."""
    network = model.get_model_object("diffusion_model")

    def teacache_forward(self, *args, **kwargs):
        return 0.9 * type(self).forward_orig(self, *args, **kwargs)

    def wrapper(apply_model, args):
        network.forward_orig = types.MethodType(teacache_forward, network)
        try:
            return apply_model(args["input"], args["timestep"], **args["c"])
        finally:
            del network.forward_orig

    model.set_model_unet_function_wrapper(wrapper)


@patch
def torch_hook(model):
    block = model.get_model_object("diffusion_model.blocks.0")

    def halve_block(module, args, output):
        return output / 2

    def wrapper(apply_model, args):
        with block.register_forward_hook(halve_block):
            return apply_model(args["input"], args["timestep"], **args["c"])

    model.set_model_unet_function_wrapper(wrapper)


@patch
def unpicklable(model):
    lock = threading.Lock()

    def locked_attention(func, *args, **kwargs):
        with lock:
            return 1.2 * func(*args, **kwargs)

    set_override(model, locked_attention)


@patch
def reads_a_weight(model):
    total = model.get_model_object("diffusion_model.blocks.0.ffn.0.bias").abs().mean()
    set_override(model, lambda func, q, *args, **kwargs: func(q * (2 + total), *args, **kwargs))


@patch
def replaces_a_weight(model):
    zeros = torch.nn.Parameter(torch.zeros(1, 6, 256))
    model.add_object_patch("diffusion_model.blocks.0.modulation", zeros)


@patch
def copies_to_a_device(model):
    """What MultiGPU CFG Split does where there is a second GPU."""
    second = model.deepclone_multigpu(new_load_device=torch.device("cpu"))
    second.is_multigpu_base_clone = True
    model.set_additional_models("multigpu", [second])


@patch
def fails_on_one_worker(model):
    def faulty_attention(func, *args, **kwargs):
        if sys.worker_rank() == 1:
            raise ValueError("a fault in the kernel")
        return func(*args, **kwargs)

    set_override(model, faulty_attention)


def failing_on_workers(model, fail):
    """`fail` gets the rank. Each call counts, and the count shows in the result."""
    comfyui = os.getpid()
    calls = []

    def attention(func, *args, **kwargs):
        calls.append(None)
        if os.getpid() != comfyui and len(calls) > 10:  # in the second step
            fail(sys.worker_rank())
        return func(*args, **kwargs) * (1 + len(calls) / 50)

    set_override(model, attention)


@patch
def fails_on_all_workers(model):
    failing_on_workers(model, lambda _: {}["a name that only ComfyUI's process knows"])


@patch
def fails_at_unlike_points(model):
    def fail(rank):
        if rank == 0:
            raise ValueError("a fault in the kernel")
        raise ValueError("a fault in the kernel")

    failing_on_workers(model, fail)


@patch
def runs_out_of_memory_on_one_worker(model):
    failing_on_workers(model, lambda rank: torch.empty(rank << 60, dtype=torch.uint8))


@patch
def does_not_fit_a_weight(model):
    """As a LoRA for a wider model does, which names its rows of a joined weight."""
    key = "diffusion_model.blocks.2.ffn.2.weight"
    model.add_patches({(key, (0, 4096, 8)): (torch.ones(8, 8),)})


@patch
def runs_out_of_memory(model):
    set_override(model, lambda *args, **kwargs: torch.empty(1 << 60, dtype=torch.uint8))


def pausing(model, seconds):
    """Each attention takes that long, and first notes in a file that it has begun."""
    marker = Path(folder_paths.base_path, "running")

    def slow_attention(func, *args, **kwargs):
        marker.touch()
        time.sleep(seconds)
        return func(*args, **kwargs)

    set_override(model, slow_attention)


@patch
def slow(model):
    pausing(model, 0.4)  # a Wan block attends twice


@patch
def slow_across_rows(model):
    pausing(model, 0.4)
    slow = model.model_options["transformer_options"]["optimized_attention_override"]
    set_override(model, lambda *args, **kwargs: slow(*args, **kwargs).flip(0))


@patch
def slow_merge(model):
    marker = Path(folder_paths.base_path, "running")

    def slow_change(change):
        marker.touch()
        time.sleep(0.4)
        return change

    for index in range(4):
        key = f"diffusion_model.blocks.{index}.ffn.2.bias"
        model.add_patches({(key, None, slow_change): (torch.ones(256),)})


@patch
def one_long_call(model):
    """Six seconds of compute in the first worker, while the other waits in a collective."""
    done = []

    def busy_attention(func, *args, **kwargs):
        until = time.monotonic() + 6
        while not done and sys.worker_rank() == 0 and time.monotonic() < until:
            torch.ones(1024, 1024) @ torch.ones(1024, 1024)
        done.append(True)
        return func(*args, **kwargs)

    set_override(model, busy_attention)


class Node:
    FUNCTION = "run"
    INPUTS = ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {name: (kind, {}) for name, kind in cls.INPUTS}}


class ThirdPartyPatch(Node):
    INPUTS = (("model", "MODEL"), ("patch", "STRING"))
    RETURN_TYPES = ("MODEL",)

    def run(self, model, patch):
        model = model.clone()
        return (PATCHES[patch](model) or model,)


class ThirdPartySampler(Node):
    RETURN_TYPES = ("SAMPLER",)

    def run(self):
        def sample(model, x, sigmas, extra_args, **_):
            for sigma, after in zip(sigmas, sigmas[1:], strict=False):  # noqa: RUF007
                denoised = model(x, sigma.expand(len(x)), **extra_args)
                x = torch.lerp(denoised, x, (after / sigma) ** 2)
            return x

        return (comfy.samplers.KSAMPLER(sample),)


class PromptList(Node):
    INPUTS = (("first", "CONDITIONING"), ("second", "CONDITIONING"))
    RETURN_TYPES = ("CONDITIONING",)
    OUTPUT_IS_LIST = (True,)

    def run(self, first, second):
        return ([first, second],)


class ChangedVAE(Node):
    INPUTS = (("vae", "VAE"),)
    RETURN_TYPES = ("VAE",)

    def run(self, vae):
        changed = copy.copy(vae)
        changed.first_stage_model = copy.deepcopy(vae.first_stage_model)
        changed.first_stage_model.conv2.weight.data *= 2
        return (changed,)


class NewPatcher(Node):
    """Wraps the model in a patcher that is no clone of its own, and returns a clone of that."""

    INPUTS = (("model", "MODEL"),)
    RETURN_TYPES = ("MODEL",)

    def run(self, model):
        devices = (model.load_device, model.offload_device)
        return (comfy.model_patcher.ModelPatcher(model.model, *devices).clone(),)


class DecodeSeeded(Node):
    """Some decoders draw noise from the global generator."""

    INPUTS = (("samples", "LATENT"), ("vae", "VAE"))
    RETURN_TYPES = ("IMAGE",)

    def run(self, samples, vae):
        torch.manual_seed(0)
        image = vae.decode(samples["samples"])
        return (torch.cat([image.flatten(), torch.rand(4, device=vae.patcher.load_device).cpu()]),)


class UnNormalize(Node):
    """As LTX's latent upsampler does."""

    INPUTS = (("latent", "LATENT"), ("vae", "VAE"))
    RETURN_TYPES = ("LATENT",)

    def run(self, latent, vae):
        statistics = vae.first_stage_model.per_channel_statistics
        return ({"samples": statistics.un_normalize(latent["samples"])},)


class TensorsAsLatent(Node):
    """All tensors in a conditioning or a sound, one after another."""

    INPUTS = (("value", "*"),)
    RETURN_TYPES = ("LATENT",)

    def run(self, value):
        tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(value))
        return ({"samples": torch.cat([tensor.cpu().float().flatten() for tensor in tensors])},)


class SplatAsLatent(Node):
    INPUTS = (("splat", "SPLAT"),)
    RETURN_TYPES = ("LATENT",)

    def run(self, splat):
        return TensorsAsLatent().run(vars(splat))


class AudioCodesAsLatent(Node):
    INPUTS = (("conditioning", "CONDITIONING"),)
    RETURN_TYPES = ("LATENT",)

    def run(self, conditioning):
        return ({"samples": torch.tensor(conditioning[0][1]["audio_codes"]).float()},)


class SpellingTokens(Node):
    """Generated text is then the tokens' numbers, of which a small tokenizer knows few."""

    INPUTS = (("clip", "CLIP"),)
    RETURN_TYPES = ("CLIP",)

    def run(self, clip):
        clip = clip.clone()
        clip.decode = lambda tokens, **_: " ".join(map(str, tokens))
        return (clip,)


class TextAsLatent(Node):
    INPUTS = (("text", "STRING"),)
    RETURN_TYPES = ("LATENT",)

    def run(self, text):
        return ({"samples": torch.tensor(list(text.encode())).float()},)


class ChangeFile(Node):
    """Does to a file what a user might, in the middle of a job."""

    INPUTS = (("after", "*"), ("how", "STRING"), ("target", "STRING"), ("source", "STRING"))
    RETURN_TYPES = ("*",)

    def run(self, after, how, target, source):
        {
            "copy over": lambda: shutil.copyfile(source, target),
            "truncate": lambda: os.truncate(target, 4096),
            "delete": lambda: os.remove(target),
            "rename over": lambda: os.replace(shutil.copy(source, f"{target}.new"), target),
        }[how]()
        return (after,)


class RandomModelPatch(Node):
    """Stock's loader builds these models only at their real widths."""

    INPUTS = (("kind", "STRING"), ("config", "STRING"))
    RETURN_TYPES = ("MODEL_PATCH",)

    def run(self, kind, config):
        module, _, name = kind.rpartition(".")
        module = sys.modules[module or nodes.NODE_CLASS_MAPPINGS["ModelPatchLoader"].__module__]
        with mock.patch.object(comfy.memory_management, "aimdo_enabled", False):  # no lazy layers
            model = getattr(module, name)(**json.loads(config), operations=comfy.ops.manual_cast)
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = noise / (weight.numel() // len(weight)) ** 0.5
        cpu = torch.device("cpu")
        return (comfy.model_patcher.ModelPatcher(model, cpu, cpu),)


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in Node.__subclasses__()}
