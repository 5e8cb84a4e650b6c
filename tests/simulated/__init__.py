"""Simulated GPUs, on which the real host and worker code run. See docs/simulated-gpus.md."""
