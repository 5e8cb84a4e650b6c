"""What runs in a worker: ComfyUI's model on sharded weights and a share of the tokens."""
