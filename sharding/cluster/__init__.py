"""The pool of workers. Only `broker` and `joined` import Ray, never in ComfyUI."""
