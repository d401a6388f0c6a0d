"""Memory that is transposed, stepped or in tiny rows takes paths of its own. Each is held to NumPy at ragged sizes."""

import numpy as np
import pytest
from kernel_tools import ARCHS, assert_same, check_against_numpy, kernel, whole_numbers
from test_short_rows import tasks

import tegula as tg

SIZES = [(1, 1), (5, 7), (16, 32), (47, 81), (300, 130)]


def transposed(x):
    return np.asfortranarray(x).copy("F")


def stepped(step):
    def place(x):
        spread = np.full((*x.shape[:-1], x.shape[-1] * abs(step)), 9, x.dtype)[..., ::step]
        spread[...] = x
        return spread

    return place


ON_TRANSPOSED = [
    "return x + y, x < y, tg.abs(x * y - x) * y + x * x - y",
    "return tg.sum(x), tg.sum(x * y, 0), tg.amax(x, 1), tg.argmax(x, 0), tg.argmax(x, 1), tg.argmax(x)",
    "return x - tg.amax(x, 0, keepdims=True), x - tg.sum(x, 1, keepdims=True)",
    "t = x * 2\nout[...] += t\nreturn t, t + y * 1, tg.concat([t, y], 0), tg.concat([x, t], 1)",
    "t = x + 1\nout[...] = 0\nfor k in range(3):\n    t = t + out\n    out[...] = t - y\nreturn t",
    "t = out * 1\nout[...] = x\nreturn t @ y.T, t.T + out.T",
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("body", ON_TRANSPOSED)
def test_transposed_tensors(body):
    calls = [[whole_numbers(*shape, seed=seed) for seed in range(3)] for shape in SIZES[2:]]
    check_against_numpy("x, y, out: Mut", body, calls, transposed)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float64])
def test_squares_of_every_width(dtype, arch):
    calls = [
        [whole_numbers(3, *shape, dtype=dtype), whole_numbers(3, *shape[::-1], dtype=dtype)] for shape in SIZES[2:]
    ]
    check_against_numpy("x, out: Mut", "out[...] = tg.permute(x, [0, 2, 1])", calls, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("step", "dtype"), [(2, np.float32), (3, np.uint8), (-1, np.int16), (-4, np.int64), (7, np.bool_)]
)
def test_a_stepped_store_touches_nothing_between(step, dtype, arch):
    copy = kernel("x, out: Mut", "out[...] = x", arch)
    for shape in SIZES[2:]:
        x = whole_numbers(*shape, dtype=dtype)
        out = stepped(step)(np.zeros_like(x))
        copy(stepped(step)(x), out)
        assert_same(out.base, stepped(step)(x).base)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ARCHS[:3])
@pytest.mark.parametrize("columns", [2, 3])
def test_tiny_rows(columns, arch):
    body = """
    sums = tg.sum(x, 1, keepdims=True)
    return x * sums, tg.argmax(x), tg.amax(x, 0), tg.concat([x, y], 0), tg.concat([x, y], 1), tg.permute(x, [1, 0])
    """
    calls = [[whole_numbers(rows, columns, seed=seed) for seed in range(2)] for rows in (17, 9001)]
    check_against_numpy("x, y", body, calls, arch=arch)


def test_channels_move_between_first_and_last():
    calls = [[whole_numbers(h, w, 3, dtype=np.uint8), whole_numbers(3, h, w, dtype=np.uint8)] for h, w in SIZES[2:]]
    check_against_numpy("x, y", "return tg.permute(x, [2, 0, 1]), tg.permute(y, [1, 2, 0])", calls)


@pytest.mark.parametrize("wrong", [-1, 130, 1 << 40])
def test_a_gather_checks_the_indices_of_every_block(wrong):
    x, index = whole_numbers(300, 130), np.random.default_rng(0).integers(0, 130, (300, 130))
    gather = kernel("x, index", "return tg.gather(x, index) + 1")
    assert_same(gather(x, index), np.take_along_axis(x, index, 1) + 1)
    index[299, 129] = wrong
    with pytest.raises(tg.BoundsError, match=f"index {wrong} is outside an axis of size 130"):
        gather(x, index)


def test_one_gathers_check_does_not_stand_in_for_anothers():
    x, index = whole_numbers(300, 130), np.full((300, 130), 129)
    gathers = kernel("x, y, index", "a = tg.gather(x, index)\nb = tg.gather(y, index)\nreturn a + 1, b + 1")
    with pytest.raises(tg.BoundsError, match="index 129 is outside an axis of size 2"):
        gathers(x, x[:, :2].copy(), index)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (0, 2, 1)])
def test_an_elementwise_result_lies_as_its_arguments_do(order):
    body = """
        y = x * 2 + x[:1]
        return y, tg.sum(y, 1), tg.reshape(x + 1, [-1]), tg.permute(x, [0, 2, 1]), tg.concat([x, y[:, 3:]], 1)
    """
    x = whole_numbers(5, 40, 33).transpose(order).copy().transpose(np.argsort(order))
    y, total, flat, moved, joined = kernel("x", body)(x)
    assert_same([y, total, flat, moved], [x * 2 + x[:1], (x * 2 + x[:1]).sum(1), (x + 1).ravel(), x.swapaxes(1, 2)])
    assert_same(joined, np.concatenate([x, y[:, 3:]], 1))
    assert y.strides == x.strides and list(np.argsort(joined.strides)[::-1]) == list(order)
    assert moved.flags.c_contiguous


def test_gathers_from_a_large_transposed_tensor():
    x, index = whole_numbers(300, 290).T, np.random.default_rng(0).integers(0, 290, (290, 100), np.int32)
    found = kernel("x, index", "return tg.gather(x, index), tg.gather_row(x, index[0])")(x, index)
    assert_same(found, [np.take_along_axis(x, index, 1), x[index[0]]])


@pytest.mark.parametrize("dtype", [np.int8, np.bool_])
def test_bytes_are_transposed_by_cache_lines(dtype):
    calls = [[whole_numbers(2, *shape).astype(dtype)] for shape in ((64, 128), (33, 47), (301, 130))]
    check_against_numpy("x", "return tg.permute(x, [0, 2, 1])", calls)


@pytest.mark.parametrize("shape", [(301, 19, 24), (19, 301, 24), (700, 2, 5)])
def test_short_rows_that_change_their_order(shape):
    x, y = whole_numbers(*shape), whole_numbers(shape[1], shape[0], shape[2], seed=1)
    check_against_numpy("x, y", "return tg.permute(x, [1, 0, 2]) + y", [[x, y]])


@pytest.mark.parametrize(("rows", "height", "is_copied"), [(90, 1, True), (30, 3, True), (9, 1, False), (2, 45, False)])
def test_rows_of_a_transposed_argument(rows, height, is_copied):
    body = f"""
    for i in tg.spmd({rows}):
        tg.store(tg.load(x, [i * {height}, 0], [{height}, 128]) + x[i, 0], [i * {height}, 0], out)
    """
    x, out = whole_numbers(101, 90).T, np.zeros((rows * height, 101), np.float32)
    kernel("x, out: Mut", body)(x, out)
    assert_same(out, x[: len(out)] + x[:rows, :1].repeat(height, 0))
    assert tasks("x, out: Mut", body, [x, out]) == 1 + is_copied
