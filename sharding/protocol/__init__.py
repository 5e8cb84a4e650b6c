"""What ComfyUI's process and the workers say to each other. It needs neither torch nor Ray."""
