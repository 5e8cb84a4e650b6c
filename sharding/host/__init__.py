"""What runs in ComfyUI's process: a model without weights, its patcher, and what crosses over."""
