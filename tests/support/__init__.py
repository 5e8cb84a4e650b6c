"""What the tests share: model files, scenes, and the nodes that a test ComfyUI gets."""
