"""Runs a real ComfyUI, or bare workers, on synthetic models. The commands and the tests use it."""
