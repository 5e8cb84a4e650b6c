"""A job in which the text encoder and the VAE run on the workers too."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..harness import synthetic
from ..harness.graph import Graph, Output
from .cases import BLOCKS, WIDTH
from .speed import Settings

PROMPT = "a wooden boat drifts down a misty river at dawn, past reeds and old pine trees. " * 12
T5 = {"clip_name": "t5_base.safetensors", "type": "stable_audio"}
_FLUX2 = "flux2_for_t5.safetensors"
_FLUX2_VAE = "flux2_decoder.safetensors"
_AUTOENCODER: dict[str, Any] = {
    "double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128,
    "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [],
}  # fmt: skip


def load(graph: Graph, kind: str, layout: Settings | None, **inputs: Any) -> Output:
    """A `layout` of None takes the stock loader."""
    if layout is None:
        return graph.add(kind, **inputs)
    return graph.add(f"Shardweave{kind}", layout=graph.layout(layout), **inputs)


@dataclass(frozen=True)
class WholeJob:
    title: str = "A whole FLUX.2 job: encode, 4 steps, decode 640 x 640"

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        graph = Graph()
        model = graph.stock(_FLUX2) if layout is None else graph.sharded(_FLUX2, layout)
        clip = load(graph, "CLIPLoader", layout, **T5)
        prompt = graph.add("CLIPTextEncode", clip=clip, text=graph.value(PROMPT))
        latent = graph.latent((1, 128, 40, 40))
        inputs = {"positive": prompt, "negative": prompt, "latent_image": latent}
        samples = graph.sample(model=model, steps=steps * steps, **inputs)
        vae = load(graph, "VAELoader", layout, vae_name=_FLUX2_VAE)
        return graph.save_image(graph.add("VAEDecode", samples=samples, vae=vae))


@dataclass(frozen=True)
class Untiled:
    title: str
    vae: str
    shape: tuple[int, ...]
    """That of a latent to decode, or of pictures to encode, which have their channels last."""

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        graph = Graph()
        vae = load(graph, "VAELoader", layout, vae_name=self.vae)
        shape = (max(steps - 1, 1) * self.shape[0], *self.shape[1:])
        if shape[-1] == 3:
            return graph.save(graph.add("VAEEncode", pixels=graph.value({"rand": shape}), vae=vae))
        return graph.save_image(graph.add("VAEDecode", samples=graph.latent(shape), vae=vae))


def write_models(models: Path) -> None:
    write_t5(models)
    flux2 = synthetic.flux2(WIDTH, BLOCKS // 2, BLOCKS // 2, context_in_dim=768)
    synthetic.write_checkpoint(models / "diffusion_models" / _FLUX2, flux2, "mixed")
    narrow = autoencoder(z_channels=32, batch_norm_latent=True, decoder_width=32)
    synthetic.write_checkpoint(models / "vae" / _FLUX2_VAE, narrow, "fp32")


def write_t5(models: Path) -> None:
    file = models / "text_encoders" / T5["clip_name"]
    if not file.exists():
        synthetic.write_checkpoint(file, synthetic.t5("base"), "fp16")


def autoencoder(decoder_width: int = 128, **changes: Any) -> synthetic.Shapes:
    config = {**_AUTOENCODER, **changes}
    network = importlib.import_module("comfy.ldm.models.autoencoder").AutoencoderKL(
        ddconfig=config,
        decoder_ddconfig={**config, "ch": decoder_width},
        embed_dim=config["z_channels"],
    )
    return {key: tuple(value.shape) for key, value in network.state_dict().items()}
