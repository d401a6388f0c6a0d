"""Training: backward passes and optimiser steps."""

import torch
import torch.nn.functional as F

import tegula as tg
from benchmarks.workloads.workload import Workload


@tg.jit
def layer_norm_backward(dy, x, weight, mean, rstd):
    normed = (x - mean) * rstd
    g = dy * weight
    dx = (g - tg.mean(g, -1, keepdims=True) - normed * tg.mean(g * normed, -1, keepdims=True)) * rstd
    return dx, tg.sum(dy * normed, 0), tg.sum(dy, 0)


def torch_layer_norm_backward(dy, x, weight, mean, rstd):
    normed = (x - mean) * rstd
    g = dy * weight
    dx = (g - g.mean(-1, keepdim=True) - normed * (g * normed).mean(-1, keepdim=True)) * rstd
    return dx, (dy * normed).sum(0), dy.sum(0)


def native_layer_norm_backward(dy, x, weight, mean, rstd):
    return torch.ops.aten.native_layer_norm_backward(dy, x, weight.shape, mean, rstd, weight, weight, [True] * 3)


def layer_norm_inputs(rows, width):
    x = torch.randn(rows, width)
    return torch.randn(rows, width), x, torch.randn(width), x.mean(-1, True), x.var(-1, False, True).rsqrt()


@tg.jit
def adamw(p: tg.Mut[tg.Tensor], m: tg.Mut[tg.Tensor], v: tg.Mut[tg.Tensor], g, lr: float, step: int):
    m[...] = 0.9 * m + 0.1 * g
    v[...] = 0.999 * v + 0.001 * g * g
    p[...] = p * (1 - lr * 0.01) - lr / (1 - 0.9**step) * m / (tg.sqrt(v / (1 - 0.999**step)) + 1e-8)


def torch_adamw(p, m, v, g, lr, step):
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.mul_(1 - lr * 0.01).addcdiv_(m, (v / (1 - 0.999**step)).sqrt_().add_(1e-8), value=-lr / (1 - 0.9**step))


def fused_adamw(p, m, v, g, lr, step):
    settings = dict(lr=lr, beta1=0.9, beta2=0.999, weight_decay=0.01, eps=1e-8, amsgrad=False, maximize=False)
    torch._fused_adamw_([p], [g], [m], [v], [], [torch.tensor(float(step))], **settings)


def adamw_inputs(*shape):
    return torch.randn(shape), torch.randn(shape), torch.rand(shape), torch.randn(shape), 1e-2, 7


@tg.jit
def swiglu_backward(dy, gate, up):
    s = tg.sigmoid(gate)
    return dy * up * s * (1 + gate * (1 - s)), dy * gate * s


def torch_swiglu_backward(dy, gate, up):
    return torch.ops.aten.silu_backward(dy * up, gate), dy * F.silu(gate)


def swiglu_inputs(rows, width):
    """The gate and its partner are the halves of one projection."""
    return torch.randn(rows, width).bfloat16(), *torch.randn(rows, 2 * width).bfloat16().chunk(2, 1)


@tg.jit
def batch_norm_backward(dy, x, weight, mean, rstd):
    count = x.shape[0] * x.shape[2] * x.shape[3]
    normed = (x - mean[:, None, None]) * rstd[:, None, None]
    dbias, dweight = tg.sum(dy, (0, 2, 3)), tg.sum(dy * normed, (0, 2, 3))
    dx = (dy - (dbias[:, None, None] + normed * dweight[:, None, None]) / count) * (weight * rstd)[:, None, None]
    return dx, dweight, dbias


def torch_batch_norm_backward(dy, x, weight, mean, rstd):
    return torch.ops.aten.native_batch_norm_backward(dy, x, weight, None, None, mean, rstd, True, 1e-5, [True] * 3)


def batch_norm_inputs(*shape):
    x = torch.randn(shape)
    return torch.randn(shape), x, torch.randn(shape[1]), x.mean((0, 2, 3)), x.var((0, 2, 3), False).rsqrt()


@tg.jit
def lars(p: tg.Mut[tg.Tensor], velocity: tg.Mut[tg.Tensor], g, lr: float):
    """Momentum, with each step scaled by the ratio of the layer's norm to its gradient's."""
    step = g + 1e-4 * p
    trust = tg.sqrt(tg.sum(p * p)) / (tg.sqrt(tg.sum(step * step)) + 1e-9)
    velocity[...] = 0.9 * velocity + trust * step
    p -= lr * velocity


def torch_lars(p, velocity, g, lr):
    step = g.add(p, alpha=1e-4)
    velocity.mul_(0.9).addcmul_(step, p.norm() / (step.norm() + 1e-9))
    p.sub_(velocity, alpha=lr)


@tg.jit
def bias_gelu_backward(dy, x, bias, ROWS: tg.Const[int] = 16, COLUMNS: tg.Const[int] = 512):
    dx, dbias = tg.create_tensor(x.shape, x.dtype), tg.full(bias.shape, 0.0)
    for i, j in tg.spmd(tg.cdiv(x.shape[0], ROWS), tg.cdiv(x.shape[1], COLUMNS)):
        at = [i * ROWS, j * COLUMNS]
        h = tg.load(x, at, [ROWS, COLUMNS]) + tg.load(bias, [j * COLUMNS], [COLUMNS])
        t = tg.tanh(0.7978845608 * h * (1 + 0.044715 * h * h))
        slope = 0.5 * (1 + t) + 0.5 * h * (1 - t * t) * (0.7978845608 + 0.1070322243 * h * h)
        grad = tg.load(dy, at, [ROWS, COLUMNS]) * slope
        tg.store(grad, at, dx)
        tg.store(tg.sum(grad, 0), [j * COLUMNS], dbias, atomic="add")
    return dx, dbias


def torch_bias_gelu_backward(dy, x, bias):
    dx = torch.ops.aten.gelu_backward(dy, x + bias, approximate="tanh")
    return dx, dx.sum(0)


@tg.jit
def softmax_backward(dy, p, keep, scale: float):
    """Through dropout and then softmax, for attention's scores."""
    g = tg.where(keep, dy / 0.9, 0.0)
    return p * (g - tg.row_sum(g * p)) * scale


def torch_softmax_backward(dy, p, keep, scale):
    return (
        torch._softmax_backward_data(torch.ops.aten.native_dropout_backward(dy, keep, 1 / 0.9), p, -1, p.dtype) * scale
    )


def scores_inputs(*shape):
    return torch.randn(shape), torch.randn(shape).softmax(-1), torch.rand(shape) < 0.9, 0.125


@tg.jit
def lstm_cell(gates, cell, bias, BLOCK: tg.Const[int] = 256):
    batch, width = cell.shape
    hidden, state = tg.create_tensor(cell.shape, cell.dtype), tg.create_tensor(cell.shape, cell.dtype)
    parts, biases = gates.reshape([batch, 4, width]), bias.reshape([4, width])
    for b, j in tg.spmd(batch, tg.cdiv(width, BLOCK)):
        i, f, g, o = (
            tg.load(parts, [b, k, j * BLOCK], [BLOCK]) + tg.load(biases, [k, j * BLOCK], [BLOCK]) for k in range(4)
        )
        c = tg.sigmoid(f) * tg.load(cell, [b, j * BLOCK], [BLOCK]) + tg.sigmoid(i) * tg.tanh(g)
        tg.store(c, [b, j * BLOCK], state)
        tg.store(tg.sigmoid(o) * tg.tanh(c), [b, j * BLOCK], hidden)
    return hidden, state


def torch_lstm_cell(gates, cell, bias):
    i, f, g, o = (gates + bias).chunk(4, 1)
    c = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def lstm_inputs(batch, width):
    return torch.randn(batch, 4 * width), torch.randn(batch, width), torch.randn(4 * width)


@tg.jit
def rms_norm_backward(dy, x, weight, ROWS: tg.Const[int] = 32):
    """Each block takes some rows one by one, and leaves its own part of the weight's gradient."""
    rows, width = x.shape
    dx, parts = tg.create_tensor(x.shape, x.dtype), tg.create_tensor([tg.cdiv(rows, ROWS), width], tg.f32)
    for i in tg.spmd(parts.shape[0]):
        w, dw = tg.load(weight, [0], [width]), tg.full([width], 0.0)
        for row in range(i * ROWS, min(rows, (i + 1) * ROWS)):
            h, g = (tg.cast(tg.load(each, [row, 0], [width]), tg.f32) for each in (x, dy))
            rstd = tg.rsqrt(tg.mean(h * h) + 1e-6)
            dw += g * h * rstd
            tg.store(rstd * (g * w - h * rstd * rstd * tg.mean(g * w * h)), [row, 0], dx)
        tg.store(dw, [i, 0], parts)
    return dx, tg.sum(parts, 0)


def torch_rms_norm_backward(dy, x, weight):
    h, g = x.to(weight.dtype), dy.to(weight.dtype)
    rstd = (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    dx = rstd * (g * weight - h * rstd * rstd * (g * weight * h).mean(-1, keepdim=True))
    return dx.to(x.dtype), (g * h * rstd).sum(0)


@tg.jit
def byte_momentum(p, g, codes, scales, lr: float):
    """A step with a momentum that is kept as int8, with a scale for every 256 elements."""
    moved, new_scales = tg.create_tensor(p.shape, p.dtype), tg.create_tensor(scales.shape, tg.f32)
    new_codes = tg.create_tensor(codes.shape, tg.i8)
    for i in tg.spmd(scales.shape[0]):
        m = 0.5 * scales[i] * tg.load(codes, [i * 256], [256]) + tg.load(g, [i * 256], [256])
        scale = tg.amax(tg.abs(m)) / 127
        tg.store(tg.load(p, [i * 256], [256]) - lr * m, [i * 256], moved)
        tg.store(tg.cast(m / scale, tg.i8, mode="rint"), [i * 256], new_codes)
        new_scales[i] = scale
    return moved, new_codes, new_scales


def torch_byte_momentum(p, g, codes, scales, lr):
    m = 0.5 * scales[:, None] * codes.view(-1, 256) + g.view(-1, 256)
    scale = m.abs().amax(1, keepdim=True) / 127
    return p - lr * m.view(-1), (m / scale).round().to(torch.int8).view(-1), scale[:, 0]


def momentum_inputs(blocks):
    """Whole numbers and an odd largest one, so that no code lies near a tie."""
    g, codes = torch.randint(-20, 20, (2, blocks * 256))
    g[::256] = 41 - codes[::256]
    return torch.randn(blocks * 256), g.float(), codes.to(torch.int8), torch.full([blocks], 2.0), 0.01


@tg.jit
def weight_norm_backward(dw, v, gain):
    """For a convolution's weights `gain * v / |v|`, with a norm for each output channel."""
    norm = tg.sqrt(tg.sum(v * v, (1, 2, 3), keepdims=True))
    dgain = tg.sum(dw * v, (1, 2, 3), keepdims=True) / norm
    return gain / norm * (dw - v * dgain / norm), dgain


def torch_weight_norm_backward(dw, v, gain):
    norm = v.square().sum((1, 2, 3), keepdim=True).sqrt()
    dgain = (dw * v).sum((1, 2, 3), keepdim=True) / norm
    return gain / norm * (dw - v * dgain / norm), dgain


def filter_inputs(outputs, inputs):
    v = torch.randn(outputs, inputs, 3, 3)
    return v + torch.randn_like(v), v, torch.rand(outputs, 1, 1, 1)


@tg.jit
def causal_softmax(scores, scale: float, ROWS: tg.Const[int] = 8):
    heads, rows, columns = scores.shape
    out = tg.create_tensor(scores.shape, scores.dtype)
    for h, i in tg.spmd(heads, tg.cdiv(rows, ROWS)):
        s = tg.cast(tg.load(scores, [h, i * ROWS, 0], [ROWS, columns]), tg.f32) * scale
        s = tg.where(tg.arange(columns) <= i * ROWS + tg.arange(ROWS)[:, None], s, -float("inf"))
        e = tg.exp(s - tg.row_max(s))
        tg.store(e / tg.row_sum(e), [h, i * ROWS, 0], out)
    return out


def torch_causal_softmax(scores, scale):
    seen = torch.ones(scores.shape[1:], dtype=torch.bool).tril()
    return torch.where(seen, scores * scale, -torch.inf).softmax(-1)


@tg.jit
def row_adagrad(table: tg.Mut[tg.Tensor], squares: tg.Mut[tg.Tensor], g, lr: float):
    """Adagrad for embeddings, with one accumulator for each row."""
    squares += tg.mean(g * g, 1)
    table -= lr * g / (tg.sqrt(squares)[:, None] + 1e-8)


def torch_row_adagrad(table, squares, g, lr):
    squares += g.square().mean(1)
    table.addcdiv_(g, squares.sqrt()[:, None] + 1e-8, value=-lr)


def adagrad_inputs(rows, width):
    return torch.randn(rows, width), torch.rand(rows), torch.randn(rows, width), 0.01


@tg.jit
def prelu_backward(dy, x, slopes):
    """With a slope for each channel of [N, C, H, W]."""
    return tg.where(x > 0, dy, dy * slopes[:, None, None]), tg.sum(tg.where(x > 0, 0.0, dy * x), (0, 2, 3))


def torch_prelu_backward(dy, x, slopes):
    return torch.where(x > 0, dy, dy * slopes[:, None, None]), torch.where(x > 0, 0.0, dy * x).sum((0, 2, 3))


@tg.jit
def layer_scale_backward(dy, x, gain, kept):
    """For a residual branch that has a gain for each feature, and that some sequences drop."""
    g = dy * kept[:, None, None]
    return g * gain, tg.sum(g * x, (0, 1))


def torch_layer_scale_backward(dy, x, gain, kept):
    g = dy * kept[:, None, None]
    return g * gain, (g * x).sum((0, 1))


def branch_inputs(*shape):
    return *torch.randn(2, *shape), torch.randn(shape[2]), (torch.arange(shape[0]) % 5 < 4) / 0.8


@tg.jit
def attention_deltas(out, dout, TOKENS: tg.Const[int] = 64):
    """The row sums that attention's backward pass starts from: [B, T, H, D] to [B, H, T]."""
    B, T, H, D = out.shape
    deltas = tg.create_tensor([B, H, T], tg.f32)
    for b, h, i in tg.spmd(B, H, tg.cdiv(T, TOKENS)):
        o, g = (tg.cast(tg.load(x[b, :, h], [i * TOKENS, 0], [TOKENS, D]), tg.f32) for x in (out, dout))
        tg.store(tg.sum(o * g, 1), [b, h, i * TOKENS], deltas)
    return deltas


def torch_attention_deltas(out, dout):
    return (out.float() * dout).sum(-1).transpose(1, 2).contiguous()


@tg.jit
def clipped_lion(weight: tg.Mut[tg.Tensor], momentum: tg.Mut[tg.Tensor], grad, BLOCK: tg.Const[int] = 4096):
    """A step of Lion, after the gradient's norm has been cut to 1."""
    blocks = tg.cdiv(len(grad), BLOCK)
    parts = tg.create_tensor([blocks], tg.f32)
    for i in tg.spmd(blocks):
        g = tg.load(grad, [i * BLOCK], [BLOCK])
        parts[i] = tg.sum(g * g)
    scale = tg.minimum(tg.rsqrt(tg.sum(parts)), 1.0)
    for i in tg.spmd(blocks):
        g, m, w = (tg.load(x, [i * BLOCK], [BLOCK]) for x in (grad, momentum, weight))
        g = g * scale
        tg.store(w * 0.999 - tg.where(0.9 * m + 0.1 * g > 0, 1e-4, -1e-4), [i * BLOCK], weight)
        tg.store(0.99 * m + 0.01 * g, [i * BLOCK], momentum)


def torch_clipped_lion(weight, momentum, grad):
    g = grad * (1 / grad.norm()).clamp(max=1)
    weight.mul_(0.999).sub_(torch.where(0.9 * momentum + 0.1 * g > 0, 1e-4, -1e-4))
    momentum.mul_(0.99).add_(g, alpha=0.01)


WORKLOADS = [
    Workload(
        layer_norm_backward,
        torch_layer_norm_backward,
        layer_norm_inputs,
        (9, 37),
        (128, 768),
        (4099, 1000),
        native_layer_norm_backward,
    ),
    Workload(adamw, torch_adamw, adamw_inputs, (5, 37), (64, 768), (3001, 1531), fused_adamw),
    Workload(swiglu_backward, torch_swiglu_backward, swiglu_inputs, (3, 37), (32, 1536), (1001, 2816), tolerance=1e-2),
    Workload(
        batch_norm_backward,
        torch_batch_norm_backward,
        batch_norm_inputs,
        (2, 3, 4, 5),
        (8, 64, 14, 14),
        (13, 96, 55, 57),
    ),
    Workload(
        lars,
        torch_lars,
        lambda *shape: (*(torch.randn(shape) for _ in range(3)), 1e-7),
        (5, 37),
        (128, 576),
        (2047, 2305),
    ),
    Workload(
        bias_gelu_backward,
        torch_bias_gelu_backward,
        lambda *shape: (*torch.randn(2, *shape), torch.randn(shape[1])),
        (19, 37),
        (64, 1024),
        (2039, 3001),
    ),
    Workload(softmax_backward, torch_softmax_backward, scores_inputs, (2, 3, 37), (4, 128, 128), (23, 509, 509)),
    Workload(lstm_cell, torch_lstm_cell, lstm_inputs, (3, 37), (16, 512), (1021, 1150)),
    Workload(
        rms_norm_backward,
        torch_rms_norm_backward,
        lambda *shape: (*torch.randn(2, *shape).bfloat16(), torch.randn(shape[1])),
        (35, 37),
        (128, 576),
        (2047, 2560),
        tolerance=1e-2,
    ),
    Workload(byte_momentum, torch_byte_momentum, momentum_inputs, (3,), (144,), (16411,)),
    Workload(weight_norm_backward, torch_weight_norm_backward, filter_inputs, (3, 5), (64, 64), (640, 641)),
    Workload(
        causal_softmax,
        torch_causal_softmax,
        lambda heads, n: (torch.randn(heads, n, n).bfloat16(), 0.125),
        (2, 19),
        (4, 96),
        (11, 701),
        tolerance=1e-2,
    ),
    Workload(row_adagrad, torch_row_adagrad, adagrad_inputs, (5, 37), (512, 64), (40009, 96)),
    Workload(
        prelu_backward,
        torch_prelu_backward,
        lambda *shape: (*torch.randn(2, *shape), torch.rand(shape[1])),
        (2, 3, 4, 5),
        (4, 32, 14, 14),
        (17, 64, 55, 57),
    ),
    Workload(layer_scale_backward, torch_layer_scale_backward, branch_inputs, (2, 3, 37), (2, 64, 192), (23, 197, 768)),
    Workload(
        attention_deltas,
        torch_attention_deltas,
        lambda *shape: tuple(torch.randn(2, *shape).bfloat16()),
        (1, 70, 2, 24),
        (1, 128, 4, 64),
        (3, 1531, 12, 80),
    ),
    Workload(
        clipped_lion,
        torch_clipped_lion,
        lambda n: tuple(torch.randn(3, n).clone().unbind()),
        (37,),
        (30011,),
        (4000037,),
        tolerance=1e-3,
    ),
]
