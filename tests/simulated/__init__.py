"""Simulated GPUs, on which the real host and worker code run. See docs/testing-gpus.md."""
