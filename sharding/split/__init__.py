"""Applies a family's plan to ComfyUI's model on a worker, with hooks that split its tokens."""
