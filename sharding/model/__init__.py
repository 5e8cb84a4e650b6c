"""ComfyUI's model without its weights, and what ComfyUI's process and the workers both do to it."""
