"""Weights in every format as plain bytes, and the memory that holds them."""
