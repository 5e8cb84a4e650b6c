"""The VAE in ComfyUI's process."""
