"""Each length of row is covered exactly, whether its end takes masks or pieces."""

import numpy as np
import pytest
from kernel_tools import ARCHS, check_against_numpy, kernel, whole_numbers

LENGTHS = [*range(1, 36), 63, 65, 127, 129, 255, 300]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float32, np.float64])
def test_only_the_row_is_written(arch, dtype):
    calls = [
        (whole_numbers(3, 310, dtype=dtype), whole_numbers(3, n, dtype=dtype), np.full((3, 620), 9, dtype))
        for n in LENGTHS
    ]
    body = "n = x.shape[1]\nwide[:, 1 : n + 1] = x + x\nstepped[:, 0 : 2 * n : 2] = x"
    check_against_numpy("wide: Mut, x, stepped: Mut", body, calls, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_positions_are_compared_however_far_apart(arch):
    body = "left, right = tg.arange(len(x), dtype=tg.i64), n\nreturn left < right, right <= left, left == right"
    masks, triangle = kernel("x, n", body, arch), kernel("x, n", "return tg.tri(x.shape, True, n)", arch)
    x = np.zeros((150, 150))
    for n in [-(2**63), -(2**32), -129, -1, 0, 1, 31, 32, 128, 149, 2**32 + 5, 2**63 - 1]:
        left = np.arange(150)
        np.testing.assert_array_equal(masks(x, n), [left < n, n <= left, left == n])
        np.testing.assert_array_equal(triangle(x, n), left - left[:, None] >= n)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("source", "part"), [("int32", "u8"), ("float64", "i16"), ("uint16", "i8")])
def test_elements_split_into_their_parts(arch, source, part):
    compiled = kernel("x", f"parts = tg.reinterpret_view(x, tg.{part})\nreturn parts, parts[:, 1:] + 1", arch)
    for n in LENGTHS:
        x = np.random.default_rng(n).integers(0, 256, (2, n * np.dtype(source).itemsize), np.uint8).view(source)
        whole, later = compiled(x)
        np.testing.assert_array_equal(whole, x.view(whole.dtype))
        np.testing.assert_array_equal(later, x.view(whole.dtype)[:, 1:] + 1)
