"""The diffusion model, from stock's sampler to its forward on the workers."""
