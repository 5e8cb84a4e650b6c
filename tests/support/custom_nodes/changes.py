"""Changes that a node can make to any kind of model, behind its patcher's back.

Each is a generator: it makes the change, yields, and undoes it. `MakeChange` begins one, now or in
the middle of the next run, and `UndoChanges` ends them all.
"""

import contextlib
import copy
import functools
import inspect
import os
import random
import textwrap
from dataclasses import dataclass
from unittest import mock

import comfy.patcher_extension
import comfy.sd
import comfy.utils
import numpy
import torch

CHANGES = {}
_OPEN = contextlib.ExitStack()


@dataclass
class Target:
    network: torch.nn.Module
    block: torch.nn.Module
    layer: torch.nn.Module
    """One inside that block."""
    last: torch.nn.Module
    """One outside all blocks."""
    norm: torch.nn.Module
    function: str
    """One of `torch.nn.functional` that the network calls."""
    held: torch.Tensor = None
    """The layer's weight, as a node has taken it before any run."""


def target_of(value):
    if isinstance(value, comfy.sd.VAE):
        network = value.first_stage_model
        paths = ("decoder.mid.block_1", "conv2", "decoder.conv_out", "norm1", "group_norm")
    elif isinstance(value, comfy.sd.CLIP):
        network = value.cond_stage_model
        text = "clip_l.transformer.text_model"
        paths = (f"{text}.encoder.layers.1", "mlp.fc1", f"{text}.final_layer_norm")
        paths += ("layer_norm1", "layer_norm")
    else:
        network = value.model.diffusion_model
        paths = ("blocks.1", "ffn.0", "head.head", "norm2", "gelu")
    block, layer, last, norm, function = paths
    block = network.get_submodule(block)
    parts = (block.get_submodule(layer), network.get_submodule(last), block.get_submodule(norm))
    return Target(network, block, *parts, function, parts[0].weight.data)


def change(function):
    CHANGES[function.__name__] = contextlib.contextmanager(function)


def scaled(forward, factor):
    @functools.wraps(forward)  # which gives it the name of ComfyUI's own
    def changed(*args, **kwargs):
        return factor * forward(*args, **kwargs)

    return changed


# Weights. Doubling and then halving round nothing, so the undoing gives the file's values again.


@change
def writes_to_a_weight(target):
    target.layer.weight.data.mul_(2)
    yield
    target.layer.weight.data.mul_(0.5)


@change
def writes_to_a_held_weight(target):
    target.held[:4] *= 16
    yield
    target.held[:4] /= 16


@change
def writes_through_numpy(target):
    target.layer.bias.detach().numpy()[:] *= 16
    yield
    target.layer.bias.detach().numpy()[:] /= 16


@change
def writes_outside_the_blocks(target):
    target.last.weight.data.mul_(2)
    yield
    target.last.weight.data.mul_(0.5)


@change
def loads_a_state_dict(target):
    def load(factor):
        state = {key: factor * value for key, value in target.layer.state_dict().items()}
        target.layer.load_state_dict(state)

    load(4)
    yield
    load(0.25)


@change
def replaces_a_weight(target):
    def replace(factor):
        comfy.utils.set_attr_param(target.layer, "weight", factor * target.layer.weight)

    replace(-1)
    yield
    replace(-1)


@change
def reads_a_weight(target):
    assert target.layer.weight.abs().sum() > 0
    yield


# Attributes, hooks and classes


@change
def sets_an_attribute(target):
    with mock.patch.object(target.norm, "eps", 2.0):
        yield


@change
def sets_forward(target):
    layer = target.layer
    with mock.patch.object(layer, "forward", scaled(layer.forward, 0.5)):
        yield


@change
def adds_a_hook(target):
    with target.layer.register_forward_hook(lambda _, __, output: output.flip(-1)):
        yield


@change
def swaps_a_class(target):
    kind = type(target.layer)

    class Weaker(kind):
        def forward(self, x):
            return 0.3 * super().forward(x)

    target.layer.__class__ = Weaker
    yield
    target.layer.__class__ = kind


@change
def replaces_a_method(target):
    kind = type(target.block)
    with mock.patch.object(kind, "forward", scaled(kind.forward, 0.8)):
        yield


@change
def edits_a_methods_source(target):
    kind = type(target.block)
    source = textwrap.dedent(inspect.getsource(kind.forward)).replace("return ", "return 0.6 * ")
    made = {}
    exec(source, vars(inspect.getmodule(kind)), made)  # noqa: S102
    made["forward"].__qualname__ = kind.forward.__qualname__
    with mock.patch.object(kind, "forward", made["forward"]):
        yield


# Modules' functions, and the state of the process


@change
def replaces_a_function(target):
    functions = torch.nn.functional
    with mock.patch.object(
        functions, target.function, scaled(getattr(functions, target.function), 0.7)
    ):
        yield


@change
def replaces_an_unused_function(_):
    with mock.patch.object(torch.nn.functional, "ctc_loss", lambda *_: None):
        yield


@change
def adds_a_global_hook(target):
    def halve(module, _, output):
        return output / 2 if module is target.layer else None

    with torch.nn.modules.module.register_module_forward_hook(halve):
        yield


@change
def turns_on_autocast(_):
    with torch.autocast("cpu", torch.bfloat16):
        yield


@change
def draws_and_reads_the_environment(target):
    def shake(_, __, output):
        gain = float(os.environ.get("CHANGES_GAIN", 0))
        return output * (gain + random.random() + numpy.random.rand())

    random.seed(1)
    numpy.random.seed(2)
    with mock.patch.dict(os.environ, CHANGES_GAIN="0.5"), target.last.register_forward_hook(shake):
        yield


def in_mid_run(value, begin):
    """Gives a version of the model that calls `begin` once, when its run is under way."""
    waiting = [begin]

    def once(*_):
        while waiting:
            waiting.pop()()

    if isinstance(value, comfy.sd.VAE):  # as stock sizes the decode
        estimate = value.memory_used_decode
        value = copy.copy(value)
        value.memory_used_decode = lambda *given: once() or estimate(*given)
        return value
    value = value.clone()
    if isinstance(value, comfy.sd.CLIP):  # as it is loaded, cold or warm
        value.patcher.add_callback(comfy.patcher_extension.CallbacksMP.ON_APPLY_HOOKS, once)
    else:  # after the first step
        value.set_model_sampler_post_cfg_function(lambda given: once() or given["denoised"])
    return value


class MakeChange:
    RETURN_TYPES = ("*",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        inputs = {"value": "*", "change": "STRING", "is_late": "BOOLEAN", "after": "*"}
        return {"required": {name: (kind, {}) for name, kind in inputs.items()}}

    def run(self, value, change, is_late, after):
        made = CHANGES[change](target_of(value))
        if is_late:
            return (in_mid_run(value, lambda: _OPEN.enter_context(made)),)
        _OPEN.enter_context(made)
        return (value,)


class UndoChanges:
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"after": ("LATENT", {})}}

    def run(self, after):
        _OPEN.close()
        return (after,)


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in (MakeChange, UndoChanges)}
