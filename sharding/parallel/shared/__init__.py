"""The shared-memory back end, for workers on one machine. It needs neither NCCL nor peer access."""
