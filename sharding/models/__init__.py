"""The kinds of model. Each folder has the code of ComfyUI's process and that of the workers."""
