"""The pool of workers. Only `broker`, `supervisor` and `joined` import Ray, never in ComfyUI."""
