"""A benchmark case for the user's own checkpoint, with inputs of the shapes that it takes."""

from __future__ import annotations

from pathlib import Path

from ...errors import SetupError
from ..harness.graph import randn
from .speed import Case

_PROMPT_WIDTHS = ("context_in_dim", "context_dim", "cap_feat_dim", "text_dim")


def case_for(file: Path, latent: tuple[int, ...] | None, prompt: tuple[int, ...] | None) -> Case:
    """The default is about a megapixel, or 17 frames of a quarter of that, and 512 words."""
    # These import ComfyUI, whose folder is known only now.
    from ...models.diffusion.component import DiffusionModel
    from ...weights.mapped import ModelFile

    skeleton = DiffusionModel(ModelFile(str(file))).build()
    if skeleton.mapped.container == "gguf":
        raise SetupError(f"Stock ComfyUI cannot load {file.name}, so there is nothing to compare.")
    form = skeleton.model.latent_format
    config = skeleton.model.model_config.unet_config
    side = 1024 // getattr(form, "spacial_downscale_ratio", 8)
    sizes = (side, side) if form.latent_dimensions == 2 else (5, side // 2, side // 2)
    widths = (config.get(key) or getattr(skeleton.network, key, 0) for key in _PROMPT_WIDTHS)
    if not (prompt := prompt or (512, next(filter(None, widths), 0)))[-1]:
        raise SetupError(
            f"The width of {file.name}'s prompt is not known. Give --prompt WORDS,WIDTH."
        )
    latent = latent or (form.latent_channels, *sizes)
    pooled = {"pooled_output": randn(1, 1280 if config.get("adm_in_channels") else 768)}
    title = f"{file.name}, {' x '.join(map(str, latent))}"
    return Case(title, file.name, None, (1, *latent), (1, *prompt), conditions=pooled)
