"""Chroma, and Radiance, whose pixel head needs all tokens. Both have FLUX's blocks."""

from .flux import DOUBLE, FINAL, SINGLE
from .vocabulary import Plan

PLANS = (
    Plan("Chroma", ("comfy.ldm.chroma.model.Chroma",), (DOUBLE, SINGLE), FINAL),
    Plan("Chroma Radiance", ("comfy.ldm.chroma_radiance.model.ChromaRadiance",), (DOUBLE, SINGLE)),
)
