"""The benchmark's diffusion models, which have random weights, and their jobs."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from ..harness import synthetic
from .speed import Case

WIDTH = 512
BLOCKS = 4
HEADS = WIDTH // synthetic.HEAD_WIDTH

FLUX2 = Case(
    title="FLUX.2 fp8mixed + LoRA, 2,816 tokens",
    checkpoint="flux2.safetensors",
    lora="flux2_lora.safetensors",
    latent=(1, 128, 48, 48),
    prompt=(1, 512, 512),
)
WAN = Case(
    title="Wan scaled FP8 + LoRA, 3,072 tokens",
    checkpoint="wan.safetensors",
    lora="wan_lora.safetensors",
    latent=(1, 16, 3, 64, 64),
    prompt=(1, 512, 4096),
)
H3 = Case(
    title="MiniMax H3 fp8mixed + LoRA, 3,072 tokens",
    checkpoint="h3.safetensors",
    lora="h3_lora.safetensors",
    latent=(1, 24, 3, 60, 60),
    sound=(1, 32, 2, 58),
    prompt=(1, 256, 640),
)
KREA2 = Case(
    title="Krea 2 fp8mixed + LoRA, 2,816 tokens",
    checkpoint="krea2.safetensors",
    lora="krea2_lora.safetensors",
    latent=(1, 16, 1, 96, 96),
    prompt=(1, 512, 12 * 160),
)
WAN_CFG = replace(WAN, title="The same Wan with CFG", cfg=3.0)
IN_BF16 = (
    # Smaller, since a CPU without bf16 instructions multiplies about seven times slower in it.
    replace(
        FLUX2,
        title="FLUX.2 fp8mixed + LoRA, 320 tokens",
        latent=(1, 128, 16, 16),
        prompt=(1, 64, 512),
        # Stock rounds a thousand times this to bf16. Its default, 3.5, would dwarf all other error.
        conditions={"guidance": 4.0},
    ),
    replace(
        WAN,
        title="Wan scaled FP8 + LoRA, 300 tokens",
        latent=(1, 16, 3, 20, 20),
        prompt=(1, 64, 4096),
    ),
)


def without_lora(case: Case) -> Case:
    return replace(case, title=case.title.replace(" + LoRA", ""), lora=None)


def in_fp32(case: Case) -> Case:
    """The same job, from a file whose weights need no widening."""
    title = re.sub(r"(fp8mixed|scaled FP8) \+ LoRA", "fp32", case.title)
    return replace(case, title=title, checkpoint=f"fp32_{case.checkpoint}", lora=None)


def write_models(models: Path) -> None:
    h3 = synthetic.minimax_h3(WIDTH, BLOCKS, text_dim=640, token_refiner_num_layers=1)
    for case, shapes, form in (
        (FLUX2, synthetic.flux2(WIDTH, BLOCKS // 2, BLOCKS // 2), "mixed"),
        (WAN, synthetic.wan(WIDTH, BLOCKS), "scaled"),
        (H3, h3, "mixed"),
        (KREA2, synthetic.krea2(WIDTH, BLOCKS, txtdim=160), "mixed"),
    ):
        synthetic.write_checkpoint(models / "diffusion_models" / case.checkpoint, shapes, form)
        synthetic.write_checkpoint(
            models / "diffusion_models" / in_fp32(case).checkpoint, shapes, "fp32"
        )
        synthetic.write_lora(models / "loras" / str(case.lora), shapes, seed=1)
