"""Tensors whose tokens are split among workers, and what each of torch's operations does to one."""
