"""Sharded weights and split attention in plain torch: no ComfyUI and no Ray."""
