"""Installs what the commands need, and leaves nothing running when they are stopped."""
