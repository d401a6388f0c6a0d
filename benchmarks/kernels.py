"""The kernels, as a user would write them. Softmax, tensor-level matmul and attention are those of `tegula demo`."""

import math

import tegula as tg

Left = tg.Tensor[tg.bf16, ("M", "K")]
Right = tg.Tensor[tg.bf16, ("K", "N")]
Product = tg.Tensor[tg.bf16, ("M", "N")]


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
def tiled_matmul(a: Left, b: Right, out: tg.Mut[Product], BM: tg.Const[int] = 128, BN: tg.Const[int] = 256):
    M, K = a.shape
    for i, j in tg.spmd(tg.cdiv(M, BM), tg.cdiv(b.shape[1], BN)):
        acc = tg.full([BM, BN], 0.0, tg.f32)
        for k in range(0, K, 64):
            acc = tg.matmul_acc(acc, tg.load(a, [i * BM, k], [BM, 64]), tg.load(b, [k, j * BN], [64, BN]))
        tg.store(acc, [i * BM, j * BN], out)


@tg.jit
def linear(x, weight):
    return tg.matmul(x, weight, b_trans=True, out_dtype=x.dtype)


@tg.jit
def add(a, b, out: tg.Mut[tg.Tensor]):
    out[...] = a + b


@tg.jit
def softmax(x):
    e = tg.exp(x - tg.row_max(x))
    return e / tg.row_sum(e)


@tg.jit
def attention(q, k, v, BM: tg.Const[int] = 96, BN: tg.Const[int] = 128):
    B, H, S, D = q.shape
    out = tg.create_tensor(q.shape, q.dtype)
    for b, h, i in tg.spmd(B, H, tg.cdiv(S, BM)):
        qt = tg.load(q, [b, h, i * BM, 0], [BM, D])
        top = tg.full([BM, 1], -math.inf)
        total = tg.full([BM, 1], 0.0)
        acc = tg.full([BM, D], 0.0)
        end = min(S, (i + 1) * BM)
        for j in range(0, end, BN):
            s = tg.matmul(qt, tg.load(k[b, h, :end], [j, 0], [BN, D]), b_trans=True) * D**-0.5
            s = tg.where(tg.tri([BM, BN], diagonal=i * BM - j), s, -math.inf)
            new = tg.maximum(top, tg.row_max(s))
            p = tg.exp(s - new)
            shrink = tg.exp(top - new)
            total = total * shrink + tg.row_sum(p)
            acc = tg.matmul_acc(acc * shrink, tg.cast(p, v.dtype), tg.load(v[b, h, :end], [j, 0], [BN, D]))
            top = new
        tg.store(acc / total, [b, h, i * BM, 0], out)
    return out
