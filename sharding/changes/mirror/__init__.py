"""Keeps the state of patches the same in ComfyUI's process and on the workers."""
