"""Small all-in-one checkpoints, laid out as SDXL's and LTX-2.3's are."""

import json

import torch

from shardweave.sharding.tools.harness import synthetic

from . import encoders, vaes
from .models import SHAPES, named


def sdxl(library):
    def write(path):
        clip = {name: _state(encoders.shapes(name)) for name in ("clip_l", "clip_g")}
        parts = {
            "model.diffusion_model.": _state(SHAPES["sdxl_for_small_clip"]()),
            "conditioner.embedders.0.transformer.": clip["clip_l"],
            "conditioner.embedders.1.model.": _as_open_clip(clip["clip_g"]),
            "first_stage_model.": vaes.weights("sd"),
        }
        synthetic.save(path, _joined(parts), named("sdxl_for_small_clip"))

    return library.once("checkpoints", "sdxl", write)


def ltx2(library):
    def write(path):
        sound = vaes.weights("ltx_sound")
        projection = {
            f"{track}_aggregate_embed.{name}": shape
            for track, width in (("video", 128), ("audio", 64))
            for name, shape in (("weight", (width, 49 * 64)), ("bias", (width,)))
        }
        parts = {
            "model.diffusion_model.": _state(SHAPES["ltx23"]()),
            "text_embedding_projection.": _state(projection),
            "vae.": vaes.weights("ltx"),
            "": {key.replace("autoencoder.", "audio_vae."): value for key, value in sound.items()},
        }
        config = json.dumps({**vaes.CONFIGS["ltx"], **vaes.LTX_SOUND})
        synthetic.save(path, _joined(parts), {**named("ltx23"), "config": config})

    return library.once("checkpoints", "ltx23", write)


def _state(shapes):
    return synthetic.random_state(shapes, "fp16")[0]


def _joined(parts):
    return {prefix + key: t for prefix, state in parts.items() for key, t in state.items()}


def _as_open_clip(state):
    """With fused attention and a transposed projection, which ComfyUI's loader takes apart."""
    from comfy.diffusers_convert import convert_text_enc_state_dict_v20

    renamed = convert_text_enc_state_dict_v20({f"x.transformer.{k}": t for k, t in state.items()})
    return {
        key.removeprefix("x."): t.clone(memory_format=torch.contiguous_format)
        for key, t in renamed.items()
    }
