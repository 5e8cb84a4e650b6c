"""A model's weights in its files, and merging LoRAs into them."""
