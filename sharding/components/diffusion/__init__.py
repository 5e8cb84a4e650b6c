"""The diffusion model as a component. `host.diffusion` is its caller."""
