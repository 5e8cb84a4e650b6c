"""The split by a written plan, which hands a block ordinary tensors, so that it can be compiled."""
