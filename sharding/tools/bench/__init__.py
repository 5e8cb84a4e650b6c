"""The `demo` and `bench` commands."""
