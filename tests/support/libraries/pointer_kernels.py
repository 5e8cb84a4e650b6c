"""An installed library whose kernels, like compiled ones, need a tensor's own memory."""

import torch
from torch.nn import functional


def _plain(*tensors):
    assert all(type(tensor) is torch.Tensor for tensor in tensors), "a kernel got no pointer"


def _attend(q, k, v, layout, **options):
    _plain(q, k, v)
    dim = 1 if layout == "HND" else 2
    q, k, v = (tensor.transpose(1, dim) for tensor in (q, k, v))
    k = k - k.mean(2, keepdim=True)
    k = k + 0.2 * torch.sin(3 * k)
    return functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, dim)


def sageattn(q, k, v, is_causal=False, attn_mask=None, tensor_layout="HND"):
    """Like SageAttention, it centres the keys over the whole sequence, and distorts them."""
    return _attend(q, k, v, tensor_layout, attn_mask=attn_mask, is_causal=is_causal)


def flash_attn_func(q, k, v, dropout_p=0.0, causal=False):
    return _attend(q, k, v, "NHD", dropout_p=dropout_p, is_causal=causal)


def windowed(q, k, v, window):
    offsets = torch.arange(q.shape[1])[:, None] * k.shape[1] // q.shape[1] - torch.arange(
        k.shape[1]
    )
    return _attend(q, k, v, "NHD", attn_mask=offsets.abs() <= window)


def with_gains(q, k, v, gains):
    """`gains` has one for each row and head."""
    return _attend(q, k, v, "NHD") * gains.transpose(1, 2)


def across_heads(q, k, v):
    return _attend(q, k, v.roll(1, 2), "NHD")


def across_queries(q, k, v):
    return _attend(q + q.roll(1, 1), k, v, "NHD")


def smooth(tokens):
    _plain(tokens)
    return 0.7 * tokens + 0.3 * tokens.roll(1, -2)
