"""Files whose nodes reach into a model, and files that lack some of a model's weights."""

import importlib

import torch
from safetensors.torch import load_file

from shardweave.sharding.tools.harness import synthetic

from . import encoders
from .models import SHAPES
from .small_models import MODELS

_OWN_LAYERS = ("input_hint_block.", "zero_convs.", "middle_block_out.")
"""Those of a ControlNet that its UNet lacks."""


def control_lora(library):
    """For the small SD1.5, from which it takes all of its other weights."""

    def write(path):
        shapes = {"lora_controlnet": (1,)}
        for key, shape in _controlnet().items():
            if key.startswith(_OWN_LAYERS):
                shapes[key] = shape
            elif key.endswith(".to_q.weight"):
                layer = key.removesuffix("weight")
                shapes |= {f"{layer}up": (shape[0], 4), f"{layer}down": (4, shape[1])}
        synthetic.write_checkpoint(path, shapes, "fp32")

    return library.once("controlnet", "control-lora", write)


def difference_controlnet(library):
    """Its loader adds the small SD1.5's weights to it."""

    def write(path):
        shapes = {f"control_model.{key}": shape for key, shape in _controlnet().items()}
        synthetic.write_checkpoint(path, {**shapes, "difference": (1,)}, "fp32")

    return library.once("controlnet", "difference", write)


def rt_detr(library):
    """It has its real size, which is fixed in its source."""

    def write(path):
        shapes = synthetic.shapes_of("comfy.ldm.rt_detr.rtdetr_v4.RTv4")
        learned = {k: s for k, s in shapes.items() if k.endswith((".weight", ".bias"))}
        synthetic.write_checkpoint(path, learned, "fp16")

    return library.once("diffusion_models", "rt-detr", write)


def sam3(library):
    """Its text encoder, and of its detector only the weights by which ComfyUI knows it."""

    def write(path):
        width = 64
        text = {
            "positional_embedding": (32, width),
            "token_embedding.weight": (49408, width),
            "ln_final.weight": (width,),
            "ln_final.bias": (width,),
        }
        layers = {
            "ln_1.": (width,),
            "ln_2.": (width,),
            "attn.in_proj_": (3 * width, width),
            "attn.out_proj.": (width, width),
            "mlp.c_fc.": (2 * width, width),
            "mlp.c_proj.": (width, 2 * width),
        }
        for block in range(4):
            for layer, shape in layers.items():
                name = f"transformer.resblocks.{block}.{layer}"
                text |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
        shapes = {
            "detector.backbone.vision_backbone.trunk.blocks.0.attn.qkv.weight": (3072, 1024),
            "detector.transformer.decoder.query_embed.weight": (200, 256),
            "tracker.no_mem_embed": (1, 1, 256),
            **_prefixed("detector.backbone.language_backbone.encoder.", text),
        }
        synthetic.write_checkpoint(path, shapes, "fp16")

    return library.once("checkpoints", "sam3", write)


def svd_vae(library):
    def write(path):
        from comfy.ldm.modules.diffusionmodules.model import Encoder
        from comfy.ldm.modules.temporal_ae import VideoDecoder

        importlib.import_module("support.custom_nodes.small_parts")
        config = {
            "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32,
            "ch_mult": [1, 2, 4, 4], "num_res_blocks": 1, "attn_resolutions": [],
        }  # fmt: skip
        halves = {
            "encoder": Encoder(**config),
            "decoder": VideoDecoder(**config, video_kernel_size=[3, 1, 1]),
        }
        state = torch.nn.ModuleDict(halves).state_dict()
        synthetic.write_checkpoint(path, {k: tuple(t.shape) for k, t in state.items()}, "fp32")

    return library.once("vae", "svd", write)


def flux_without_t5(library):
    def write(path):
        shapes = {
            **_prefixed("model.diffusion_model.", SHAPES["flux1_fill"]()),
            **_prefixed("text_encoders.clip_l.transformer.", encoders.shapes("clip_l")),
        }
        synthetic.write_checkpoint(path, shapes, "fp16")

    return library.once("checkpoints", "flux-without-t5", write)


def wan_checkpoint(library, form):
    def write(path):
        tensors = load_file(library.path(library.checkpoint("wan", form)))
        synthetic.save(path, _prefixed("model.diffusion_model.", tensors))

    return library.once("checkpoints", f"wan-with-prefix-{form}", write)


def clip_l_without_projection(library):
    """As the file that is published for FLUX."""

    def write(path):
        tensors = load_file(library.path(encoders.write(library, "clip_l"), "text_encoders"))
        del tensors["text_projection.weight"]
        synthetic.save(path, tensors)

    return library.once("text_encoders", "clip_l-without-projection", write)


def _controlnet():
    config = {**MODELS["sd15"].config, "num_heads": 8, "hint_channels": 3}
    return synthetic.shapes_of("comfy.cldm.cldm.ControlNet", **config)


def _prefixed(prefix, table):
    return {prefix + key: value for key, value in table.items()}
