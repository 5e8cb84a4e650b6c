"""Names what a file holds from its keys, for reports and errors. Loading is left to ComfyUI."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")


class Family(NamedTuple):
    name: str
    pattern: str
    folder: str = ""
    """The folder and the loader for a file that is not a diffusion model."""

    @property
    def described(self) -> str:
        return f"a {self.name}" if self.folder else f"a diffusion model ({self.name})"

    @property
    def where_it_belongs(self) -> str:
        return (
            f"It belongs in {self.folder or 'models/diffusion_models, for Load Diffusion Model'}."
        )


_FAMILIES = (
    Family(
        "LoRA",
        r"[._]lora[._](down|up|A|B)\b|\.(lokr|hada)_w1|\.diff(_b)?$",
        "models/loras, for Load LoRA",
    ),
    Family(
        "ControlNet",
        r"^(controlnet_\w+|control_model|zero_convs)\.",
        "models/controlnet, for Load ControlNet Model",
    ),
    Family("FLUX.2", r"^double_stream_modulation_img\."),
    Family("Chroma", r"^distilled_guidance_layer\."),
    Family("HunyuanVideo", r"^txt_in\.individual_token_refiner\."),
    Family("FLUX.1", r"^double_blocks\.0\.img_attn\."),
    Family("Wan", r"^head\.modulation$"),
    Family("MiniMax H3", r"^audio_patch_proj\."),
    Family("Krea 2", r"^txtfusion\."),
    Family("Ideogram 4", r"^embed_image_indicator\."),
    Family("Lens", r"^transformer_blocks\.0\.img_mlp\.w1\."),
    Family("Qwen-Image", r"^transformer_blocks\.0\.img_mod\."),
    Family("LTX-Video", r"^patchify_proj\."),
    Family("Lumina 2 or Z-Image", r"^cap_embedder\."),
    Family("Stable Diffusion 3", r"^joint_blocks\."),
    Family("Stable Diffusion UNet", r"^input_blocks\.0\.0\."),
    Family(
        "text encoder",
        r"(^|\.)(encoder\.block|text_model|embed_tokens|token_embd|enc\.blk)\.",
        "models/text_encoders, for Load CLIP",
    ),
    Family("VAE", r"(^|\.)decoder\.(conv_in|conv1|conv_out)\.", "models/vae, for Load VAE"),
)


def model_prefix(keys: Collection[str]) -> str:
    """What the diffusion model's keys begin with, as in an all-in-one checkpoint."""
    return next((p for p in _PREFIXES if sum(key.startswith(p) for key in keys) > 5), "")


def family_of(keys: Collection[str]) -> Family | None:
    prefix = model_prefix(keys)
    text = "\n".join(key.removeprefix(prefix)[:200] for key in keys if key.startswith(prefix))
    return next((known for known in _FAMILIES if re.search(known.pattern, text, re.M)), None)
