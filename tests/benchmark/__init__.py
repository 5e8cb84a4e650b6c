"""The parts of `python . bench` that only make docs/performance.md. They need a git checkout."""
