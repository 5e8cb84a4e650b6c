"""Runs a stock loader as far as the call that would read its files, and loads them our way.

So which file a name means, and which options an input sets, is never written here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import comfy.sd
import torch

from ..host.job import Notice
from ..host.runtime import Runtime
from ..layout import Layout
from ..models.diffusion.patcher import load_model
from ..models.text_encoder.component import TextEncoder
from ..models.text_encoder.remote import load_clip
from ..models.vae.component import Autoencoder, autoencoder_of
from ..models.vae.loader import load_vae
from ..monkeypatch import arguments_of
from ..weights.mapped import ModelFile

StockLoader = Callable[[], Any]
"""Runs the stock node on its inputs, and gives its outputs."""


def clip(runtime: Runtime, stock: StockLoader, layout: Layout) -> tuple[Any, ...]:
    options = arguments_of(comfy.sd, "load_clip", stock)
    first, *more = map(ModelFile.as_it_is_now, options.pop("ckpt_paths"))
    if options.get("model_options", {}).get("load_device") == torch.device("cpu"):
        slowdown = "With device=cpu, it runs in ComfyUI's own process, on the CPU."
        remedy = "Set device=default on its loader."
        outputs = tuple(stock())
        notice = Notice(first.name, slowdown, remedy, file=first.name)
        runtime.note_left_here(outputs[0].cond_stage_model, notice)
        return outputs
    return (load_clip(runtime, TextEncoder(first, tuple(more), options), layout),)


def vae(runtime: Runtime, stock: StockLoader, layout: Layout) -> tuple[Any, ...]:
    component = autoencoder_of(stock)
    if component is None:  # the TAESDs and pixel space, which cost less than sending a picture
        return tuple(stock())
    return (load_vae(runtime, component, layout),)


def checkpoint(runtime: Runtime, stock: StockLoader, layout: Layout) -> tuple[Any, ...]:
    options = arguments_of(comfy.sd, "load_checkpoint_guess_config", stock)
    file = ModelFile.as_it_is_now(options["ckpt_path"])
    model = load_model(runtime, file.path, "default", layout, is_in_checkpoint=True)
    embeddings = {"embedding_directory": options.get("embedding_directory")}
    encoder = TextEncoder(file, options=embeddings, is_in_checkpoint=True)
    return model, load_clip(runtime, encoder, layout), _checkpoints_vae(runtime, file, layout)


def _checkpoints_vae(runtime: Runtime, file: ModelFile, layout: Layout) -> Any:
    def load() -> Any:
        return comfy.sd.load_checkpoint_guess_config(
            file.path, output_clip=False, output_model=False
        )

    component: Autoencoder | None = autoencoder_of(load)
    if component is None or not component.keys:
        return comfy.sd.VAE(sd={})  # as stock gives: it raises when a node uses it
    return load_vae(runtime, component, layout)
