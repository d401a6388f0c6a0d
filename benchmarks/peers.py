"""The same kernels in PyTorch, under the same names. In float64 they are the references too."""

import torch
from torch.nn import functional


def softmax(x):
    return torch.softmax(x, -1)


def rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def swiglu(gate, up):
    return functional.silu(gate) * up


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def matmul(a, b):
    return torch._int_mm(a, b) if a.dtype is torch.int8 else a @ b


def linear(x, weight):
    return functional.linear(x, weight)


def attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
