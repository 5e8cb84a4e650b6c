"""The `MODEL` that our loader gives, and the way from stock's sampler to the workers."""
