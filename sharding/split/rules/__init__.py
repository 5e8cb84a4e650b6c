"""The rules by which an operation on split tensors becomes operations on one worker's tokens."""
