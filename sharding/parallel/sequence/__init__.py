"""Sequence parallelism: attention over split tokens, by Ulysses, Ring or both."""
