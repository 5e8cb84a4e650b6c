"""What ComfyUI's process knows of the workers: what they hold, where, and for which run."""
