"""`high_precision=True` is within 1 ulp, subnormals included. The reference is mpmath, which PyTorch brings."""

import functools
import math

import mpmath
import numpy as np
from operator_checks import over

import tegula as tg

REFERENCES = {
    "exp": mpmath.exp,
    "exp2": lambda x: 2**x,
    "expm1": mpmath.expm1,
    "tanh": mpmath.tanh,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "log": mpmath.log,
    "log2": lambda x: mpmath.log(x, 2),
    "log1p": mpmath.log1p,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "sqrt": mpmath.sqrt,
    "recip": lambda x: 1 / x,
    "sin": mpmath.sin,
    "cos": mpmath.cos,
    "erf": mpmath.erf,
}
EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, -1.0, -2.0]


def inputs(dtype, count=60):
    """From every binade, from where exponentials overflow or become subnormal, and from around 0 and 1."""
    rng, info = np.random.default_rng(0), dtype.finfo
    sizes = np.ldexp(rng.uniform(0.5, 1, count), rng.integers(info.minexp - info.nmant + 1, info.maxexp, count))
    faint = rng.uniform(info.minexp - info.nmant - 2, info.minexp + 1, count // 2)
    parts = [sizes, -sizes[::3], faint, faint * math.log(2), rng.uniform(-1, 2, count), rng.normal(0, 20, count)]
    parts += [[info.max, info.smallest_subnormal, info.smallest_normal / 3, info.maxexp - 0.01, 1 + info.eps, 1, 8]]
    parts += [[info.maxexp * math.log(2) - 0.01], 1 + rng.normal(0, 1e-4, 9), np.ldexp(1.3, -np.arange(8, 60, 3))]
    return np.concatenate(parts).astype(dtype.numpy)


def ulps(got, x, reference, dtype):
    """The error of one result. Outside the function's domain, and past the largest float, it is 0 or infinite."""
    info = dtype.finfo
    with mpmath.workprec(120):
        is_huge = abs(x) > 1e4 and reference in [REFERENCES[name] for name in ("exp", "exp2", "expm1", "sigmoid")]
        exact = reference(mpmath.mpf(math.copysign(1e4, x) if is_huge else x))
        if isinstance(exact, mpmath.mpc):
            return 0 if math.isnan(got) else math.inf
        if abs(exact) >= mpmath.mpf(2) ** info.maxexp:
            return 0 if got == math.inf * mpmath.sign(exact) else math.inf
        exponent = max(mpmath.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp
        return float(abs(got - exact) / mpmath.mpf(2) ** (exponent - info.nmant)) if got == got else math.inf


@over([tg.f16, tg.bf16, tg.f32, tg.f64], tg.f32, tg.f64, tg.bf16)
def test_within_one_ulp(jit, dtype):
    functions, x = [getattr(tg, name) for name in REFERENCES], inputs(dtype)
    compute = jit(lambda x: [function(x, high_precision=True) for function in functions])
    for (name, reference), results in zip(REFERENCES.items(), compute(x)):
        pairs = zip(results.astype(np.float64).tolist(), x.astype(np.float64).tolist())
        error, worst = max((ulps(got, value, reference, dtype), value) for got, value in pairs if value)
        assert error <= 1, f"{name}({worst!r}) is {error} ulp out"


def test_angles_that_are_nearly_right(jit):
    """The last is the float that lies nearest to a multiple of pi / 2."""
    x = np.append(np.float64([1, 2, 3, 29, 204551, 2**26 + 5, 2**50 + 3]) * (math.pi / 2), 6381956970095103 * 2.0**797)
    results = jit(lambda x: [f(x, high_precision=True) for f in (tg.sin, tg.cos)])(x)
    for reference, got in zip((mpmath.sin, mpmath.cos), results):
        assert max(ulps(y, value, reference, tg.f64) for y, value in zip(got.tolist(), x.tolist())) <= 1


def test_powers_of_f64(jit):
    """Results from every binade, and so exponents that magnify the logarithm's error."""
    rng, edges = np.random.default_rng(0), np.array([*EDGES, 1, 0.5, 3, 1e308])
    x = np.concatenate([rng.uniform(0.7, 1.42, 150), 1 + rng.normal(0, 1e-9, 20), np.exp(rng.uniform(-744, 709, 30))])
    y, power = rng.uniform(-745, 709, len(x)) / np.log(x), jit(lambda x, y: tg.pow(x, y, high_precision=True))
    for got, base, exponent in zip(power(x, y).tolist(), x.tolist(), y.tolist()):
        assert ulps(got, base, functools.partial(pow, exp=exponent), tg.f64) <= 1, (base, exponent)
    x, y = (part.ravel() for part in np.meshgrid(edges, edges))
    with np.errstate(all="ignore"):
        got, expected = power(x, y), x**y
    np.testing.assert_allclose(got, expected, rtol=1e-15)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


def test_special_values_are_numpys(jit):
    names, x = ["exp", "exp2", "expm1", "tanh", "log", "log2", "log1p", "sin", "cos"], np.array(EDGES)
    functions = [*(getattr(tg, name) for name in names), tg.rsqrt, tg.sigmoid]
    with np.errstate(all="ignore"):
        expected = [*(getattr(np, name)(x) for name in names), 1 / np.sqrt(x), 1 / (1 + np.exp(-x))]
    for got, wanted in zip(jit(lambda x: [f(x, high_precision=True) for f in functions])(x), expected):
        np.testing.assert_allclose(got, wanted, rtol=1e-15)
        assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()


def test_a_scratch_tile_makes_rsqrt_precise(jit):
    @jit
    def both(x):
        t = tg.load(x, [0], [300])
        return tg.rsqrt(t), tg.tile.rsqrt(t, tg.create_tile([300], tg.f32))

    x = np.random.default_rng(0).uniform(1, 4, 299).astype(np.float32)
    (quick, precise), nearest = both(x), np.float32(1 / np.sqrt(np.float64(x)))
    assert (precise == nearest).all() and (quick != nearest).any()


def test_powers_and_scalars(jit):
    x, y = np.float32([1e-20, 1.7, 0.3, -2]), np.float32([2.1, 160.5, 3, 3])
    powers, number = jit(lambda x, y, s: (tg.pow(x, y, high_precision=True), tg.exp(s, high_precision=True)))(
        x, y, -740
    )
    assert (powers == np.float32(np.float64(x) ** y)).all()
    assert number == math.exp(-740) > 0
