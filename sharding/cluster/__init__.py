"""The pool of workers. Only `broker` imports Ray, and it runs in a process of its own."""
