"""A text encoder, whose layers are spread over the workers as a pipeline."""
