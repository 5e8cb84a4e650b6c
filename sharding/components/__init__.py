"""The kinds of model that workers load, place, patch, evict, cancel and call."""
