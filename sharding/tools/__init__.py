"""The `shardweave` command, and the real ComfyUI that it and the tests drive."""
