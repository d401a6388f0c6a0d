"""Many shapes share a handful of compilations."""

import numpy as np
import pytest

import tegula as tg


def softmax(x):
    e = tg.exp(x - tg.row_max(x))
    return e / tg.row_sum(e)


def product(a, b):
    return a @ b


@pytest.mark.parametrize(("function", "most"), [(softmax, 2), (product, 11)])
def test_a_thousand_shapes(function, most):
    compiled, random = tg.jit(function).on("cpu"), np.random.default_rng(0)
    for m, k, n in np.exp(random.uniform(0, np.log(300), (1000, 3))).astype(int):
        if function is softmax:
            np.testing.assert_allclose(compiled(np.ones((m, n), np.float32)), 1 / n, rtol=1e-6)
        else:
            assert (compiled(np.ones((m, k), np.float32), np.ones((k, n), np.float32)) == k).all()
    assert 1 <= compiled.compilations <= most


def test_an_integer_that_a_reshape_takes_is_a_size(jit):
    def scaled_heads(x, scales, heads):
        return x.reshape([x.shape[0], heads, -1])[:, :, ::2] * scales

    compiled, x = jit(scaled_heads), np.arange(480, dtype=np.float32).reshape(2, 240)
    for heads in 2, 3, 120, 4, 5, 6:
        scales = np.arange(120 // heads, dtype=np.float32) + 1
        np.testing.assert_array_equal(compiled(x, scales, heads), scaled_heads(x, scales, heads))
    assert compiled.compilations <= 4
    for heads in 7, 0, -2, 1 << 60:
        with pytest.raises(tg.ShapeError):
            compiled(x, scales, heads)
