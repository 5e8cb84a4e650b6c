"""Keeps the state of patches the same in ComfyUI's process and on the workers.

A patch's code runs on the workers, but its node may read or reset that state in ComfyUI between two
steps. So both have a copy of each object that the patch holds. A `Watch` finds what has changed in
one copy, and makes the same change in the other. Start reading at `ends.py`.
"""
