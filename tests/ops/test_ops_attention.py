"""The attention operators, against PyTorch's own and against the definition."""

import itertools

import pytest
import torch
from op_tools import bf16, blank, close, f16, f32, ints, randn
from torch.nn import functional


def defined(q, k, v, scale=None, window=(-1, -1), slopes=None, softcap=0.0):
    """For one sequence, `[L, H, D]`, whose last query stands at its last key. Gives the result and the log sums."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    scores = scores if slopes is None else scores - slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window)
    scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
    logs = scores.logsumexp(-1)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(0, 1), logs.masked_fill(logs == -torch.inf, torch.inf)


def paged(lengths, size):
    """A table that scatters the sequences over pages, with -1 where it is not used; and the number of pages."""
    counts = [-(-length // size) for length in lengths]
    table, order = torch.full((len(lengths), max(counts) + 1), -1, dtype=torch.int32), torch.randperm(sum(counts) + 1)
    for row, pages in zip(table, order[1:].split(counts)):
        row[: len(pages)] = pages
    return table, len(order)


def gathered(cache, row, length):
    """From pages `[count, size, H, D]`."""
    return cache[row.clamp(min=0).long()].flatten(0, 1)[:length]


def starts(lengths):
    return ints(0, *itertools.accumulate(lengths))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "dtype", "mask", "is_causal", "index"),
    [
        (130, 150, 2, bf16, None, True, None),
        (1, 600, 1, f16, None, False, None),
        (9, 20, 4, f32, torch.bool, False, 0),
        (3, 530, 2, f32, f32, False, 1),
        (3, 0, 4, f32, None, False, None),
        (0, 5, 4, f32, None, True, None),
    ],
)
def test_scaled_dot_product_attention(ops, queries, keys, kv_heads, dtype, mask, is_causal, index):
    q = randn(1, queries, 4, 16, dtype=dtype).transpose(1, 2)
    k, v = randn(1, kv_heads, keys, 16, dtype=dtype), randn(1, kv_heads, keys, 24, dtype=dtype, layout="padded")
    if mask is torch.bool:
        mask = torch.rand(queries, keys) < 0.5
        mask[3] = False
    elif mask:
        mask = randn(4, 1, keys)
        mask[1] = torch.finfo(f32).min
    out = blank(1, 4, queries, 24, dtype=dtype)
    ops.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, 0.3, True, out, implementation_index=index)
    wide = [x.float() for x in (q, k, v)]
    close(out, functional.scaled_dot_product_attention(*wide, mask, is_causal=is_causal, scale=0.3, enable_gqa=True))


def test_keys_broadcast(ops):
    q, k, v = randn(2, 3, 5, 8), randn(7, 8), randn(3, 7, 8)
    ops.scaled_dot_product_attention(q, k, v, out := blank(2, 3, 5, 8))
    close(out, (q @ k.T / 8**0.5).softmax(-1) @ v)


def test_dropout(ops):
    q, v, outs = torch.zeros(2, 16, 8), torch.eye(16).expand(2, 16, 16), blank(2, 2, 16, 16)
    for out in outs:
        ops.scaled_dot_product_attention(q, q, v, None, 0.25, False, None, False, out)
    kept = outs != 0
    close(outs, kept / 16 / 0.75)
    assert 0.65 < kept.double().mean() < 0.85
    assert not torch.equal(*kept) and not torch.equal(*kept[0])


@pytest.mark.parametrize(
    ("is_paged", "window", "softcap", "index"),
    [(False, (-1, 0), 0.0, None), (True, (9, 2), 2.0, 0), (False, (300, -1), 0.0, 1)],
)
def test_flash_attn_varlen_func(ops, is_paged, window, softcap, index):
    q_lengths, k_lengths = ([2, 0, 1], [1, 4, 520]) if index else ([19, 0, 1, 35], [7, 3, 0, 140])
    q, slopes = randn(sum(q_lengths), 2, 16, dtype=f16), torch.rand(len(q_lengths), 2) / 8
    table, pages = paged(k_lengths, 32) if is_paged else (None, 0)
    k, v = randn(2, *((pages, 32) if is_paged else [sum(k_lengths)]), 1, 16, dtype=f16)
    out, lse, is_causal = blank(*q.shape, dtype=f16), blank(2, len(q)), window == (-1, 0)
    ops.flash_attn_varlen_func(
        *(q, k, v, starts(q_lengths), starts(k_lengths), slopes, table, max(q_lengths), max(k_lengths), 0.0, None),
        *(is_causal, [-1, -1] if is_causal else list(window), softcap, False, True, out, lse, blank(0, dtype=f16)),
        implementation_index=index,
    )
    for n, (own, result, logs) in enumerate(zip(q.split(q_lengths), out.split(q_lengths), lse.split(q_lengths, 1))):
        cached = [gathered(x, table[n], k_lengths[n]) if is_paged else x.split(k_lengths)[n] for x in (k, v)]
        expected = defined(own, *cached, None, window, slopes[n], softcap)
        close(result, expected[0])
        close(logs, expected[1])


def test_short_flash_forms(ops):
    q, k, v = randn(3, 5, 2, 8, dtype=bf16)
    ops.flash_attn_varlen_func(q, k, v, ints(0, 5), ints(0, 5), 5, 5, out := blank(5, 2, 8, dtype=bf16))
    close(out, defined(q, k, v)[0])
    ops.flash_attn_with_kvcache(q[None], k[None], k[None], out[None])  # the caches are only read, so they can be one
    close(out, defined(q, k, k)[0])


def test_no_sequences(ops):
    q, out = randn(300, 1, 8), torch.zeros(300, 1, 8)
    ops.flash_attn_varlen_func(q, q, q, ints(0), ints(0), 0, 0, out)
    assert not out.any()


def rotated(x, cos, sin, interleaved):
    x, half = x.double().clone(), cos.shape[-1]
    a, b = (
        (x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]) if interleaved else (x[..., :half], x[..., half : 2 * half])
    )
    turned = torch.complex(a, b) * torch.complex(cos.double(), sin.double())[:, None]
    a.copy_(turned.real), b.copy_(turned.imag)
    return x


@pytest.mark.parametrize(("is_paged", "length", "causal", "splits"), [(False, 3, True, 0), (True, 2, False, 3)])
def test_flash_attn_with_kvcache(ops, is_paged, length, causal, splits):
    held, pads, rows = ints(150, 2), ints(5, 0), None if is_paged else ints(2, 0)
    table, pages = paged((held + length).tolist(), 16) if is_paged else (None, 3)
    caches = randn(2, pages, 16 if is_paged else 160, 2, 16, dtype=bf16)
    q, (k, v), old = randn(2, length, 4, 16, dtype=bf16), randn(2, 2, length, 2, 16, dtype=bf16), caches.clone()
    cos, sin = (turn(randn(1).add(torch.arange(640.0)).view(160, 4)).bfloat16() for turn in (torch.cos, torch.sin))
    out, lse = blank(*q.shape, dtype=bf16), blank(2, 4, length)
    ops.flash_attn_with_kvcache(
        *(q, *caches, k, v, cos, sin, held, rows, pads, table, None, 0.2, causal, (-1, -1), 0.0, is_paged, splits),
        *(True, out, lse),
    )
    assert (caches != old).any(-1).sum() == 2 * 2 * length * 2
    for n, start in enumerate(held.tolist()):
        new = torch.arange(start, start + length)
        keys, values = (
            (gathered(x, table[n], 160) if is_paged else x[rows[n]])[pads[n] : start + length] for x in caches
        )
        close(keys[-length:], rotated(k[n], cos[new], sin[new], is_paged))
        assert torch.equal(values[-length:], v[n])
        at = new if causal else new[:1]
        expected = defined(rotated(q[n], cos[at], sin[at], is_paged), keys, values, 0.2, (-1, causal - 1))
        close(out[n], expected[0])
        close(lse[n], expected[1], 1000)


def test_cache_seqlens_as_a_number(ops):
    q, (k, v) = randn(2, 1, 2, 8, dtype=f16), randn(2, 2, 9, 2, 8, dtype=f16)
    ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=6, out=(out := blank(*q.shape, dtype=f16)))
    close(out, torch.stack([defined(q[n], k[n, :6], v[n, :6])[0] for n in range(2)]))


@pytest.mark.parametrize(("q_lengths", "size"), [(None, 8), (None, 256), ([20, 0, 3], 5)])
def test_paged_attention(ops, q_lengths, size):
    lengths = [140, 0, 3]
    table, pages = paged(lengths, size)
    q, (k, v) = randn(sum(q_lengths or [3]), 6, 16, dtype=bf16), randn(2, pages, 2, size, 16, dtype=bf16)
    for x in k, v:  # what lies past a sequence's end may be anything
        x[table[2, 0], :, 3:] = torch.nan
    slopes, out = torch.rand(6) / 8, blank(*q.shape, dtype=bf16)
    if q_lengths:
        ops.paged_attention_prefill_infinilm(q, k, v, table, ints(*lengths), starts(q_lengths), slopes, 0.3, out)
    else:
        ops.paged_attention_infinilm(q, k, v, table.long(), ints(*lengths).long(), slopes, 0.3, out)
    for n, (own, result) in enumerate(zip(q.split(q_lengths or 1), out.split(q_lengths or 1))):
        cached = [gathered(x.transpose(1, 2), table[n], lengths[n]) for x in (k, v)]
        close(result, defined(own, *cached, 0.3, (-1, 0), slopes)[0])


@pytest.mark.parametrize(
    ("tokens", "dtype", "is_neox", "extra"), [((5,), bf16, True, ()), ((2, 3), f32, False, (4, True))]
)
def test_rotary_embedding(ops, tokens, dtype, is_neox, extra):
    positions, angles, fused = torch.randint(9, tokens), randn(9, 4), randn(*tokens, 5 * 16, dtype=dtype)
    cache, (offset, inverse) = torch.cat([angles.cos(), angles.sin()], -1), extra or (0, False)
    expected, chosen = fused.double().view(-1, 5, 16), angles[positions.flatten()] * (-1 if inverse else 1)
    expected[:, :4, offset:] = rotated(expected[:, :4, offset:], chosen.cos(), chosen.sin(), not is_neox)
    ops.rotary_embedding(
        positions, fused[..., :48], fused[..., 48:64].unflatten(-1, (1, 16)), cache, 16, is_neox, *extra
    )
    close(fused, expected.view(fused.shape))
