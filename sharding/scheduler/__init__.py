"""What runs side by side: the prompts of a step, the entries of a list, and queued jobs."""
