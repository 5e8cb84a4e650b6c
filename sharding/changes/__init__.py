"""What nodes have done to a model, and how that reaches the workers."""
