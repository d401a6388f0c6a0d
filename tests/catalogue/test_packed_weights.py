"""Linear layers over packed and scaled weights, which the compiler unpacks on the way into the product."""

import platform

import ml_dtypes
import numpy as np
import pytest

import tegula as tg

BF16, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e8m0fnu
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def layers(x, packed, group_scales, exponents):
    whole, (n, k) = tg.reinterpret_view(packed, tg.i4), (packed.shape[0], x.shape[1])
    grouped = tg.reshape(tg.reshape(whole[:, :192], [n, -1, 64]) * group_scales[:, :, None], [n, 192])
    floats = tg.dequant_mx(tg.reinterpret_view(packed, tg.f4e2m1)[:, :k], exponents, tg.bf16)
    shifted = tg.cast(whole[:, 1 : k + 1], tg.bf16)
    return [tg.matmul(x[:, : w.shape[1]], w, b_trans=True) for w in (grouped, floats, shifted)]


def check_layers(function, rows):
    """All the numbers are small multiples of a quarter, so every sum is exact."""
    rng = np.random.default_rng(rows)
    x, packed = rng.integers(-4, 5, (rows, 203)), rng.integers(0, 256, (19, 104), np.uint8)
    scales, powers = rng.integers(1, 5, (19, 3)), 2.0 ** rng.integers(-1, 3, (19, 7))
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(19, -1)
    whole = (codes.astype(int) ^ 8) - 8
    weights = (
        whole[:, :192] * scales.repeat(64, 1),
        E2M1[codes[:, :203]] * powers.repeat(32, 1)[:, :203],
        whole[:, 1:204],
    )
    for got, w in zip(function(x.astype(BF16), packed, scales.astype(BF16), powers.astype(E8M0)), weights, strict=True):
        np.testing.assert_array_equal(got, x[:, : w.shape[1]] @ w.T)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("rows", [1, 3, 17, 40])
def test_layers(jit, rows):
    check_layers(jit(layers), rows)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize(("arch", "rows"), [("sse2", 6), ("avx2", 1), ("avx2", 17)])
def test_layers_with_narrower_registers(arch, rows):
    check_layers(tg.jit(layers).on("cpu", arch=arch), rows)


@pytest.mark.parametrize("group", [3, 32])
def test_reshapes_of_computed_groups(jit, group):
    """The first few are computed in their new shape, and the others cannot be."""

    def merge(x, scales, offsets):
        n, groups = scales.shape
        grouped, by_group = tg.reshape(x, [n, groups, group]), scales[:, :, None]
        merged = [tg.reshape(y, [n, -1]) for y in (grouped * by_group, grouped + offsets, grouped[:, ::-1] - by_group)]
        written = grouped + by_group
        seen = tg.reshape(written, [n, -1])
        written[0] = 0
        return [y + 1 for y in (*merged, seen, tg.reshape(grouped - by_group, [-1]), tg.reshape(grouped * 2, [n, -1]))]

    rng = np.random.default_rng(0)
    x, scales, offsets = (rng.integers(-99, 99, shape, np.int32) for shape in ((4, 5 * group), (4, 5), group))
    grouped, by_group = x.reshape(4, 5, group), scales[:, :, None]
    written = (grouped + by_group) * np.array([0, 1, 1, 1])[:, None, None]
    wanted = grouped * by_group, grouped + offsets, grouped[:, ::-1] - by_group, written, grouped - by_group, x * 2
    for got, y in zip(jit(merge)(x, scales, offsets), wanted, strict=True):
        np.testing.assert_array_equal(got.ravel(), y.ravel() + 1)
