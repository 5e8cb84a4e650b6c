"""Nodes for the tests of nodes that reach into a model."""

import contextlib
import itertools
import os
import sys

import torch


class Node:
    FUNCTION = "run"
    INPUTS = ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {name: (kind, {}) for name, kind in cls.INPUTS}}


class SeedTorch(Node):
    """Stock's training node draws a LoRA's first values from the global generator."""

    INPUTS = (("model", "MODEL"), ("after", "*"))
    RETURN_TYPES = ("MODEL",)

    def run(self, model, after):
        torch.manual_seed(0)
        return (model,)


class SecondCopy(Node):
    """What TorchCompileModel does before it compiles, which would take minutes."""

    INPUTS = (("model", "MODEL"),)
    RETURN_TYPES = ("MODEL",)

    def run(self, model):
        return (model.clone(disable_dynamic=True),)


class BoxesAsLatent(Node):
    INPUTS = (("boxes", "*"),)
    RETURN_TYPES = ("LATENT",)

    def run(self, boxes):
        fields = ("x", "y", "width", "height", "score")
        return ({"samples": torch.tensor([[box[f] for f in fields] for box in boxes[0]])},)


class DrawsNoise(Node):
    """Adds noise to the tokens. Only the `global` source leaves a trace in torch's generator."""

    INPUTS = (("model", "MODEL"), ("source", "STRING"))
    RETURN_TYPES = ("MODEL",)

    def run(self, model, source):
        held = torch.Generator(model.load_device).manual_seed(0)

        def noise(like):
            if source == "global":
                return torch.randn_like(like)
            if source == "forked":
                with torch.random.fork_rng():
                    torch.manual_seed(0)
                    return torch.randn_like(like)
            generator = held if source == "held" else torch.Generator(like.device).manual_seed(0)
            return torch.randn(like.shape, generator=generator, device=like.device)

        def replace(args, extra):
            return extra["original_block"]({**args, "img": args["img"] + noise(args["img"])})

        model = model.clone()
        model.set_model_patch_replace(replace, "dit", "double_block", 0)
        return (model,)


class CutsOffInACall(Node):
    """Calls one of Wan's layers in this process, at once or in each step. Meanwhile the file is cut
    off, just after that many looks at a file's size: the worst moment for whoever has looked."""

    INPUTS = (("model", "MODEL"), ("path", "STRING"), ("looks", "INT"), ("in_a_step", "BOOLEAN"))
    RETURN_TYPES = ("MODEL",)

    def run(self, model, path, looks, in_a_step):
        network = model.model.diffusion_model
        counter = itertools.count(1)

        def watch(_, event, function):
            if event == "c_return" and function in (os.stat, os.fstat) and next(counter) == looks:
                with contextlib.suppress(PermissionError):  # Windows protects a mapped file
                    os.truncate(path, 4096)

        def embedded():
            sys.setprofile(watch)
            try:
                return network.text_embedding[0](torch.ones(1, 4096)).mean()
            finally:
                sys.setprofile(None)

        early = None if in_a_step else embedded()
        model = model.clone()
        model.set_model_sampler_post_cfg_function(
            lambda args: args["denoised"] + (embedded() if in_a_step else early)
        )
        return (model,)


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in Node.__subclasses__()}
