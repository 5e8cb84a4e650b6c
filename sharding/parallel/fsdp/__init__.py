"""FSDP and HSDP on bytes: each worker keeps a shard of a block, and all-gathers it for use."""
