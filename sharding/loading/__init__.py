"""The seam to stock's loaders, borrowing what they build, and giving it back."""
