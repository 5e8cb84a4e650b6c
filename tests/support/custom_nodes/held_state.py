"""Patches for Wan whose state a wrapper shares, each in another kind of object."""

import json
import random
import weakref

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.patcher_extension
import numpy
import torch

PATCHES = {}
WIDTH = 256


def patch(function):
    PATCHES[function.__name__] = function


def after_block(model, change):
    """`change` takes the tokens and `transformer_options`."""

    def replace(args, extra):
        return {"img": change(extra["original_block"](args)["img"], args["transformer_options"])}

    model.set_model_patch_replace(replace, "dit", "double_block", 1)


def around(model, wrapper):
    """`wrapper` takes a function that calls the model, and the call's `transformer_options`."""

    def outer(apply_model, args):
        def call(scale=1.0):
            return apply_model(scale * args["input"], args["timestep"], **args["c"])

        return wrapper(call, args["c"]["transformer_options"])

    model.set_model_unet_function_wrapper(outer)


def before_each_call(model, change):
    """`change` takes the sigma."""

    def wrapper(call, options):
        change(float(options["sigmas"][0]))
        return call()

    around(model, wrapper)


def filled(layer):
    generator = torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) / 16
    return layer


@patch
def bank_in_the_options(model):
    def attend(x, options):
        if "tokens" in options["bank"]:
            return x + options["bank"]["tokens"] * options["total"] * len(options["seen"])
        options["bank"]["tokens"] = x
        options["seen"].add("reference")
        options["total"].add_(0.5)
        return x

    def two_passes(call, options):
        options.update(bank={}, seen=set(), total=torch.zeros(()))
        call(scale=-1.0)
        return call()

    after_block(model, attend)
    around(model, two_passes)


@patch
def note_in_the_options(model):
    def note(x, options):
        options["loudness"] = x.abs().mean()
        return x

    def read(executor, *args, **kwargs):
        output = executor(*args, **kwargs)
        [options] = (arg for arg in args if isinstance(arg, dict))
        return output * (options.get("loudness", 1) + options.get("block_index", 0))

    after_block(model, note)
    model.add_wrapper(comfy.patcher_extension.WrappersMP.DIFFUSION_MODEL, read)


@patch
def reseeded_generators(model):
    generator = torch.Generator()
    dice = random.Random()
    legacy = numpy.random.RandomState()
    gains = numpy.zeros(WIDTH, numpy.float32)

    def reseed(sigma):
        seed = int(1000 * sigma)
        generator.manual_seed(seed)
        dice.seed(seed)
        legacy.seed(seed)
        gains[:] = sigma

    def noise(x, _, held=(generator, dice, legacy, gains)):
        drawn = torch.randn(WIDTH, generator=held[0]) + held[1].random() + held[2].rand()
        return x + drawn * torch.from_numpy(held[3])

    after_block(model, noise)
    before_each_call(model, reseed)


@patch
def changed_module(model):
    layers = filled(torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.LeakyReLU()))

    def change(sigma):
        layers[0].weight.data[0] += sigma
        layers[1].negative_slope = sigma

    def adapt(x, _):
        layers[0].bias.data.mul_(2)
        return x + layers(x)

    after_block(model, adapt)
    before_each_call(model, change)


@patch
def changed_managed_model(model):
    device = comfy.model_management.get_torch_device()
    layers = filled(torch.nn.Sequential(comfy.ops.manual_cast.Linear(WIDTH, WIDTH)))
    patcher = comfy.model_patcher.ModelPatcher(layers, device, torch.device("cpu"))
    model.set_additional_models("held", [patcher])
    after_block(model, lambda x, _: x + patcher.model(x))
    before_each_call(model, lambda sigma: layers[0].weight.data.mul_(1 + sigma))


@patch
def table_by_id(model):
    blocks = model.get_model_object("diffusion_model.blocks")
    gains = {id(block): 1.2 + index / 10 for index, block in enumerate(blocks)}
    after_block(model, lambda x, _: x * gains.get(id(blocks[1]), 1.0))


@patch
def weak_reference(model):
    block = weakref.ref(model.get_model_object("diffusion_model.blocks.0"))
    after_block(model, lambda x, _: x * (1.0 + block().self_attn.num_heads / 4))


@patch
def decayed_cache(model):
    cache = {}

    def accumulate(x, _):
        if "sum" not in cache:
            cache["sum"] = torch.zeros(x.shape)
        return x + cache["sum"].add_(x)

    def decay(sigma):
        if "sum" in cache:
            cache["sum"][:, ::2].mul_(sigma)

    after_block(model, accumulate)
    before_each_call(model, decay)


@patch
def large_value(model, megabytes, kind):
    count = megabytes * 1_000_000 // (4 * WIDTH)
    values = torch.linspace(0, 1, count * WIDTH).view(count, WIDTH)
    if kind == "module":
        adapter = torch.nn.Embedding.from_pretrained(values)
        after_block(model, lambda x, _: x + adapter(torch.tensor(count - 1)))
    else:
        held = values.numpy() if kind == "array" else values
        after_block(model, lambda x, _: x + torch.as_tensor(held[-1]))


class HeldStatePatch:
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


NODE_CLASS_MAPPINGS = {"HeldStatePatch": HeldStatePatch}
