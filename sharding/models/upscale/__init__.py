"""Upscale models, whose tiles are dealt out to the workers."""
