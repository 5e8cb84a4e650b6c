"""ComfyUI's models without their weights, and what ComfyUI's process and the workers do to them."""
