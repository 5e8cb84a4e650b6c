"""Runs stock's loaders, lends the models that they build to the workers, and gives them back."""
