"""FSDP, Ulysses and Ring in plain torch: no ComfyUI and no Ray."""
