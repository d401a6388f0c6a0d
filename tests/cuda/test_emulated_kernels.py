"""The CUDA back end's kernels compute the right values, when an emulated warp runs them on the host."""

import functools
import platform

import ml_dtypes
import numpy as np
import pytest
import random_programs
from emulator import emulate
from program_generator import generate

import tegula as tg
from tegula import demo
from tegula.targets.cuda.device import Device

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the emulator uses glibc's coroutines")

BF16 = ml_dtypes.bfloat16


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def softmax_of(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def assert_close(got, expected):
    tolerance = 2e-2 if got.dtype == BF16 else 1e-4
    assert got.shape == expected.shape
    np.testing.assert_allclose(got.astype("f8"), expected, rtol=tolerance, atol=tolerance, equal_nan=False)


@tg.jit
def product(a, b):
    return a @ b


@tg.jit
def take(x, positions):
    out = tg.create_tensor(positions.shape, x.dtype)
    for i in tg.spmd(positions.shape[0]):
        out[i] = x[positions[i]]
    return out


@pytest.mark.parametrize("shape", [(1, 1), (0, 5), (37, 75), (300, 32), (3, 5001)])
def test_softmax(shape):
    (x,) = normal(shape)
    for rows in x, x[::-1, ::2], np.asfortranarray(x):
        np.testing.assert_allclose(emulate(demo.softmax, rows), softmax_of(rows.astype("f8")), rtol=1e-5)


@pytest.mark.parametrize("m, k, n", [(130, 70, 259), (3, 0, 5), (1, 33, 1)])
def test_tile_matmul(m, k, n):
    a, b, out = normal((m, k), (k, n), (m, n), dtype=BF16)
    emulate(demo.matmul, a, b, out)
    assert_close(out, a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("m, k, n", [(70, 45, 67), (1, 70, 45), (50, 600, 3)])
def test_tensor_matmul(m, k, n):
    a, b = normal((m, k), (k, n))
    for right in b, np.asfortranarray(b):
        assert_close(emulate(product, a, right), a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_causal_attention(dtype):
    inputs = normal(*[(1, 2, 141, 40)] * 3, dtype=dtype)
    q, k, v = (x.astype("f8") for x in inputs)
    scores = np.where(np.tri(141, dtype=bool), q @ k.mT / 40**0.5, -np.inf)
    assert_close(emulate(demo.attention, *inputs), softmax_of(scores) @ v)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "f2", "f8"])
def test_lanes_exchange_values_of_every_width(dtype):
    @tg.jit
    def extremes(x):
        return tg.amax(x, 1), tg.amin(x, 1), tg.argmax(x, 1)

    x = np.random.default_rng(0).integers(-(2**62), 2**62, (5, 77))
    x = (x / 2**52 if dtype[0] == "f" else x).astype(dtype)
    for got, expected in zip(emulate(extremes, x), (x.max(1), x.min(1), x.argmax(1)), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_missing_barrier_shows(monkeypatch):
    monkeypatch.setattr(Device, "barrier", lambda self: None)
    a, b = normal((70, 45), (45, 67), dtype=BF16)
    assert not np.allclose(emulate(product, a, b).astype("f8"), a.astype("f8") @ b.astype("f8"), atol=1)


def test_the_first_failed_check_is_recorded_with_its_values():
    x = np.arange(10.0)
    assert emulate(take, x, np.array([3, 9, 0, 4])).tolist() == [3, 9, 0, 4]
    with pytest.raises(tg.BoundsError, match="1000000") as caught:
        emulate(take, x, np.array([1000000, 77, 0, 88]))
    assert "x[positions[i]]" in caught.value.location.text


@pytest.mark.parametrize("workspace", [0, 4096])
def test_a_small_workspace_fails_a_check(workspace):
    with pytest.raises(tg.ResourceError):  # for the arena
        emulate(demo.matmul, *normal((70, 70), (70, 70), (70, 70), dtype=BF16), workspace=workspace)
    with pytest.raises(tg.ResourceError):  # for a slot
        emulate(product, *normal((70, 600), (600, 70)), workspace=workspace)


@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed, monkeypatch):
    program = generate(seed)
    if sum(x.values.size for x in program.tensors) > 100_000:
        pytest.skip("too large to emulate quickly")
    function = random_programs.compiled(program, "interpret")
    monkeypatch.setattr(random_programs, "compiled", lambda *_: functools.partial(emulate, function))
    try:
        random_programs.check(program, "cuda")
    except tg.LoweringError as error:
        assert "% or // of f" in error.message
        pytest.skip(error.message)
