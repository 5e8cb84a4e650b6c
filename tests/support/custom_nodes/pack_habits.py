"""What particular packs do to a model, cut down to the habit."""

import contextlib
import copy
import random
import types
from unittest import mock

import comfy.ldm.models.autoencoder
import comfy.lora
import comfy.model_management
import comfy.ops
import comfy.sd1_clip
import torch

HABITS = {}
_UNDO = contextlib.ExitStack()
_REFILLED = torch.zeros(256)


def habit(function):
    HABITS[function.__name__] = function


def replace(owner, name, change):
    """Until `EndHabits`, the function gives `change` of its result."""
    original = getattr(owner, name)
    _UNDO.enter_context(mock.patch.object(owner, name, lambda *a, **k: change(original(*a, **k))))


def after_block(model, change):
    def patch(args, extra):
        return {"img": change(extra["original_block"](args)["img"])}

    model.set_model_patch_replace(patch, "dit", "double_block", 1)


@habit
def own_type_of_patch(model):
    """As Fooocus' inpainting does."""
    original = comfy.lora.calculate_weight

    def calculate_weight(patches, weight, key, *args, **kwargs):
        own = [patch for patch in patches if patch[1][0] == "halve"]
        others = [patch for patch in patches if patch[1][0] != "halve"]
        return original(others, weight, key, *args, **kwargs) * 0.5 ** len(own)

    _UNDO.enter_context(mock.patch.object(comfy.lora, "calculate_weight", calculate_weight))
    model.add_patches({"diffusion_model.blocks.1.ffn.0.weight": ("halve", ())})


@habit
def refills_a_patch(model):
    _REFILLED.add_(1)
    _UNDO.callback(_REFILLED.zero_)
    contents = vars(_REFILLED).setdefault("contents", (_REFILLED,))
    model.add_patches({"diffusion_model.blocks.1.ffn.2.bias": contents})


@habit
def skips_blocks_at_random(model):
    def maybe(args, extra):
        return {"img": args["img"]} if random.random() < 0.5 else extra["original_block"](args)

    random.seed(3)
    for index in range(4):
        model.set_model_patch_replace(maybe, "dit", "double_block", index)


@habit
def weight_function_with_state(model):
    state = types.SimpleNamespace(calls=0)

    def fading(weight):
        state.calls += 1
        return weight / state.calls

    def restart(apply_model, args):
        state.calls += 1
        return apply_model(args["input"], args["timestep"], **args["c"])

    model.add_weight_wrapper("diffusion_model.blocks.1.ffn.0.weight", fading)
    model.set_model_unet_function_wrapper(restart)


@habit
def turns_off_guidance(model):
    _UNDO.enter_context(
        mock.patch.object(model.model.diffusion_model.params, "guidance_embed", False)
    )


@habit
def reads_the_patchers_options(model):
    model.model_options["gain"] = 1.5
    after_block(model, lambda x: x * model.model_options.get("gain", 1))


@habit
def reads_the_base_model(model):
    base = model.model
    _UNDO.enter_context(mock.patch.object(base, "gain", 1.5, create=True))
    after_block(model, lambda x: x * getattr(base, "gain", 1))


@habit
def removes_a_block(model):
    blocks = model.model.diffusion_model.blocks
    _UNDO.callback(blocks.append, blocks.pop(3))


@habit
def replaces_attention(model):
    """Under Ring, torch's kernel would otherwise stand in for ComfyUI's."""
    attention = comfy.ldm.modules.attention.attention_pytorch
    _UNDO.enter_context(mock.patch.object(comfy.ldm.wan.model, "optimized_attention", attention))
    replace(torch.nn.functional, "scaled_dot_product_attention", lambda output: output / 2)


@habit
def replaces_addcmul(model):
    replace(torch, "addcmul", lambda output: output * 0.9)


@habit
def wraps_round(vae):
    for layer in vae.first_stage_model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            _UNDO.enter_context(mock.patch.object(layer, "padding_mode", "circular"))


@habit
def replaces_convolution(_):
    replace(torch.nn.Conv2d, "_conv_forward", lambda output: output.flip(-1))


@habit
def replaces_decode(vae):
    replace(type(vae.first_stage_model), "decode", lambda output: output / 2)


@habit
def compiles_the_decoder(vae):
    network = vae.first_stage_model
    _UNDO.callback(setattr, network, "decoder", network.decoder)
    network.decoder = torch.compile(network.decoder, disable=False, backend="eager")


@habit
def copies_the_network(vae):
    vae = copy.copy(vae)
    vae.first_stage_model = copy.deepcopy(vae.first_stage_model)
    vae.first_stage_model.decoder.conv_out.weight.data *= 0.5
    return vae


@habit
def replaces_encode_token_weights(_):
    encoder = comfy.sd1_clip.ClipTokenWeightEncoder
    replace(encoder, "encode_token_weights", lambda outputs: (outputs[0] / 2, *outputs[1:]))


class Node:
    FUNCTION = "run"
    INPUTS = ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {name: (kind, {}) for name, kind in cls.INPUTS}}


class PackHabit(Node):
    INPUTS = (("value", "*"), ("habit", "STRING"), ("after", "*"))
    RETURN_TYPES = ("*",)

    def run(self, value, habit, after):
        value = value.clone() if hasattr(value, "clone") else value
        return (HABITS[habit](value) or value,)


class EndHabits(Node):
    INPUTS = (("after", "LATENT"),)
    RETURN_TYPES = ("LATENT",)

    def run(self, after):
        _UNDO.close()
        return (after,)


class EncodeByItself(Node):
    """As Easy-Use's loader and Advanced CLIP Text Encode do."""

    INPUTS = (("clip", "CLIP"), ("text", "STRING"), ("loads", "BOOLEAN"))
    RETURN_TYPES = ("LATENT",)

    def run(self, clip, text, loads):
        if loads:
            comfy.model_management.load_model_gpu(clip.patcher)
        else:  # which leaves stock's model loaded
            clip.encode(text)
        encoder = clip.cond_stage_model.clip_l
        return ({"samples": encoder.encode_token_weights(clip.tokenize(text)["l"])[0]},)


class StepByItself(Node):
    """As a sampler does that uses no guider."""

    INPUTS = (("model", "MODEL"), ("latent", "LATENT"))
    RETURN_TYPES = ("LATENT",)

    def run(self, model, latent):
        comfy.model_management.load_model_gpu(model)
        x = latent["samples"] + torch.linspace(-1, 1, latent["samples"].shape[-1])
        text = torch.ones(1, 5, 4096)
        return ({"samples": model.model.apply_model(x, torch.tensor([0.5]), c_crossattn=text)},)


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in Node.__subclasses__()}
