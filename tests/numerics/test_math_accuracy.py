"""The math functions stay within 4 ulp of the C library's results in a wider type, over their whole domain."""

import math

import ml_dtypes
import numpy as np
import pytest
from number_samples import all_pairs, any_bits, around, assert_same_floats, assert_within

import tegula as tg

WIDER = {np.float32: np.float64, np.float64: np.longdouble}
REFERENCES = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh")},
    "erf": lambda x: np.vectorize(math.erf)(x.astype(np.float64)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "recip": lambda x: 1 / x,
}


def domain_sample(dtype):
    """Random bit patterns, ordinary sizes, and both sides of each place where a result or a method changes."""
    info, rng = np.finfo(dtype), np.random.default_rng(1)
    exponents = np.array([info.minexp - info.nmant, info.minexp - 1, info.minexp, info.maxexp - 0.5, info.maxexp])
    edges = [0, 0.5, math.sqrt(0.5), 1, math.sqrt(2), 2, 4, 2**20, info.eps, info.eps / 2, info.tiny, info.max, np.inf]
    parts = [
        any_bits(dtype),
        rng.normal(0, 2, 10_000),
        rng.uniform(-1.1, 1.1, 10_000) * info.maxexp,
        rng.uniform(-(2**21), 2**21, 5000),
        around([*edges, *exponents, *exponents * math.log(2)], dtype),
        around(np.arange(1, 2**20, 1009) * (math.pi / 2), dtype, 1),
        around([16367173 * 2.0**72, 10741887 * 2.0**11, 252.89821], dtype),  # very near multiples of pi / 2
    ]
    return np.concatenate(parts, dtype=dtype)


def compiled(jit, name):
    function = getattr(tg, name)

    def apply(x):
        return function(x)

    return jit(apply)


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize("name", REFERENCES)
def test_within_four_ulp(jit, name, dtype):
    x = domain_sample(dtype)
    got = compiled(jit, name)(x)
    assert got.dtype == dtype
    assert_within(4, got, REFERENCES[name](x.astype(WIDER[dtype])), x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["exp", "log", "sin", "tanh"])
def test_narrow_floats_round_once(jit, name, dtype):
    x = any_bits(dtype)
    got = compiled(jit, name)(x)
    assert got.dtype == dtype
    assert_within(0.501, got, REFERENCES[name](x.astype(np.float64)), x)


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize(
    ("name", "inputs", "results"),
    [
        ("exp", [0, -0.0, -np.inf, -1e30, -1e4, 1e4, 1e30, np.inf], [1, 1, 0, 0, 0, np.inf, np.inf, np.inf]),
        ("exp2", range(-126, 128), [2.0**n for n in range(-126, 128)]),
        ("log2", [2.0**n for n in range(-149, 128)], range(-149, 128)),
        ("log", [1, 0, -0.0, -1, np.inf], [0, -np.inf, -np.inf, np.nan, np.inf]),
        ("expm1", [0, -0.0, -100, -np.inf], [0, -0.0, -1, -1]),
        ("tanh", [0, -0.0, 30, -np.inf], [0, -0.0, 1, -1]),
        ("erf", [0, -0.0, 7, -np.inf], [0, -0.0, 1, -1]),
        ("sigmoid", [0, -np.inf, 100, np.inf], [0.5, 0, 1, 1]),
        ("cos", [0, -0.0, 1e-9, math.pi, np.inf], [1, 1, 1, -1, np.nan]),
        ("sin", [0, -0.0, math.pi / 2, -math.pi / 2, np.inf], [0, -0.0, 1, -1, np.nan]),
    ],
)
def test_exact_results(jit, name, inputs, results, dtype):
    x = np.array(inputs, dtype)
    assert_same_floats(compiled(jit, name)(x), results, x)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_huge_angle_leaves_its_neighbours_alone(jit, name):
    function, x = compiled(jit, name), np.linspace(-50, 50, 203, dtype=np.float32)
    alone = function(x)
    x[::7] = 1e30
    assert np.array_equal(function(x)[x != x[0]], alone[x != x[0]])


def power(x, y):
    return x**y


@pytest.mark.parametrize("dtype", WIDER)
def test_pow_within_four_ulp(jit, dtype):
    rng, info = np.random.default_rng(2), np.finfo(dtype)
    edges = around([0, 0.5, 1, 2, 3, 2**23 + 1, 2**24, info.max, np.inf], dtype, 1)
    bases = np.abs(np.concatenate([any_bits(dtype), rng.normal(1, 1e-3, 5000)], dtype=dtype))
    pairs = [
        all_pairs(edges, edges),
        (any_bits(dtype, seed=3), any_bits(dtype, seed=4)),
        (bases, rng.uniform(-1.1, 1.1, len(bases)) * info.maxexp / np.log2(bases)),  # results of every size
        (rng.normal(0, 3, 5000), rng.integers(-40, 40, 5000)),
    ]
    x, y = (np.concatenate(parts, dtype=dtype) for parts in zip(*pairs))
    x[np.isnan(x)], y[np.isnan(y)] = np.nan, np.nan  # C libraries disagree on what a signalling NaN gives
    assert_within(4, jit(power)(x, y), np.power(x.astype(WIDER[dtype]), y.astype(WIDER[dtype])), x, y)


@pytest.mark.parametrize("dtype", WIDER)
def test_small_whole_powers_are_exact(jit, dtype):
    x, y = all_pairs(np.arange(-10, 11), np.arange(8))
    assert_same_floats(jit(power)(x.astype(dtype), y.astype(dtype)), x**y, x)


@pytest.mark.parametrize("dtype", WIDER)
def test_pow_by_a_run_time_number(jit, dtype):
    x, function = np.concatenate([around([0, 1, np.inf], dtype, 1), any_bits(dtype)], dtype=dtype), jit(power)
    x[np.isnan(x)] = np.nan
    for exponent in -2, 0, 1, 2, 3, 4, 5, 2.0, 2.5, 3.0, np.inf, np.nan:
        assert_within(4, function(x, exponent), np.power(x.astype(WIDER[dtype]), exponent), x)


def test_pow_with_a_number_on_either_side(jit):
    def powers(x):
        return 10000.0**x, x**-1.5

    x = np.linspace(0, 4, 101, dtype=np.float32)
    of_constant, to_constant = jit(powers)(x)
    assert_within(4, of_constant, 10000.0 ** x.astype(np.float64), x)
    assert_within(4, to_constant, x.astype(np.float64) ** -1.5, x)


def test_common_constant_powers(jit):
    exponents = 4, -1, 0.5, -0.5
    special = np.float32([0.0, -0.0, -2, np.inf, -np.inf, np.nan])
    x = np.concatenate([special, np.geomspace(1e-9, 1e9, 999, dtype=np.float32)])
    for got, exponent in zip(jit(lambda x: [x**each for each in exponents])(x), exponents):
        with np.errstate(all="ignore"):
            expected = np.power(x.astype(np.float64), np.full(x.shape, exponent))
        assert_within(4, got, expected, x)
        assert np.signbit(got[:2]).tolist() == np.signbit(expected[:2]).tolist()


@pytest.mark.parametrize("x", [1e-300, 0.3, 7.0, 600.5])
def test_scalars_are_computed_in_f64(jit, x):
    def functions(x: float):
        return tg.exp(x), tg.log(x), tg.sin(x), tg.tanh(x)

    expected = (math.exp(x), math.log(x), math.sin(x), math.tanh(x))
    assert jit(functions)(x) == pytest.approx(expected, rel=1e-15, abs=0)
