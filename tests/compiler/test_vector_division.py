"""Vectors of integers are divided through f64, and give Python's results."""

import numpy as np
import pytest
from kernel_tools import ARCHS, kernel


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("arch", ARCHS[:1] + ARCHS[-1:])
def test_quotients_and_remainders(dtype, arch):
    divide, info, random = (
        kernel("x, d", "return x // d, x % d, x // 7", arch),
        np.iinfo(dtype),
        np.random.default_rng(0),
    )
    sizes = (random.integers(info.min, info.max, 40, dtype) >> random.integers(0, info.bits, 40).astype(dtype)).tolist()
    for d in {1, -1, 3, 49, info.min, info.max, *sizes} - {0} - ({-1} if info.min == 0 else set()):
        near = [n // d * d + step for n in [*sizes, 2**48 - 1, 1 - 2**48] for step in (-1, 0, 1)]
        x = sorted((n for n in [*near, info.min, info.max] if info.min <= n <= info.max), key=abs)
        expected = [n // d for n in x], [n % d for n in x], [n // 7 for n in x]
        for got, wanted in zip(divide(np.array(x, dtype), np.array(d, dtype)), expected):
            assert got.tolist() == [(n - info.min) % 2**info.bits + info.min for n in wanted]


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("arch", ARCHS[:1] + ARCHS[-1:])
def test_a_divisor_in_each_lane(dtype, arch):
    divide = kernel("x, d", "return x // d, x % d, x[1:2] // d, x[-1:] % d", arch)
    info, random = np.iinfo(dtype), np.random.default_rng(1)
    sizes = (random.integers(info.min, info.max, 40, dtype) >> random.integers(0, info.bits, 40).astype(dtype)).tolist()
    divisors = {1, 3, 49, info.min, info.max, *sizes, *[-1] * (info.min < 0)} - {0}
    pairs = [(n // d * d + step, d) for n in [*sizes, 2**48 - 1, 1 - 2**48] for d in divisors for step in (-1, 0, 1)]
    pairs += [(n, d) for n in (info.min, info.max) for d in divisors]
    pairs = sorted((pair for pair in pairs if info.min <= pair[0] <= info.max), key=lambda pair: abs(pair[0]))
    x, d = zip(*pairs)
    expected = [[n // m for n, m in pairs], [n % m for n, m in pairs], [x[1] // m for m in d], [x[-1] % m for m in d]]
    for got, wanted in zip(divide(np.array(x, dtype), np.array(d, dtype)), expected):
        assert got.tolist() == [(n - info.min) % 2**info.bits + info.min for n in wanted]
