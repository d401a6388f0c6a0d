"""The kernels, as a user would write them. Softmax, tile-level matmul and attention are those of `tegula demo`."""

import tegula as tg
from tegula import demo

softmax, tiled_matmul, attention = demo.softmax, demo.matmul, demo.attention


@tg.jit
def rms_norm(x, weight):
    return x * tg.rsqrt(tg.mean(x * x, -1, keepdims=True) + 1e-6) * weight


@tg.jit
def swiglu(gate, up):
    return gate * tg.sigmoid(gate) * up


@tg.jit
def rope(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + tg.concat([-x[..., half:], x[..., :half]]) * sin


@tg.jit
def matmul(a, b):
    return a @ b


@tg.jit
def linear(x, weight):
    return tg.matmul(x, weight, b_trans=True, out_dtype=x.dtype)


@tg.jit
def add(a, b, out: tg.Mut[tg.Tensor]):
    out[...] = a + b
