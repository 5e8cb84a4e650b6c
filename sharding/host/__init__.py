"""What runs in ComfyUI's process: the weight manager, and the callers of each kind of component."""
