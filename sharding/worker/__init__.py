"""A worker process: how it starts, and the requests that it answers."""
