"""Runs a function on split tensors once by the rules, and from then on as what it became."""
