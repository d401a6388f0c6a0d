"""Compiled code stays within its arguments, and ends quickly on absurd sizes.

A fault here kills or hangs its process, so each test runs in a child.
"""

import ctypes
import faulthandler
import mmap
import multiprocessing

import numpy as np
import pytest
from kernel_tools import ARCHS, check_against_numpy, kernel, whole_numbers

import tegula as tg


@pytest.fixture(scope="module", autouse=True)
def loaded_compiler():
    """The children inherit it."""
    kernel("x", "return x + 1")(whole_numbers(3, dtype=tg.bf16.numpy))


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(20)
    status = child.exitcode
    child.kill()
    assert status == 0


def fenced(values, order, at_end):
    """A copy between two pages that cannot be touched. It lies against one of them."""
    page = mmap.PAGESIZE
    room = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in 0, page + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    array = np.ndarray(values.shape, values.dtype, memory, page + (room - values.nbytes) * at_end, order=order)
    array[...] = values
    return array


def check_fenced(parameters, body, calls, arch="host"):
    def work():
        for at_end in False, True:
            check_against_numpy(
                parameters, body, calls, lambda x, end=at_end: fenced(x, "CF"[np.isfortran(x)], end), arch
            )

    in_child(work)


def test_the_fence_stops_a_read():
    x = fenced(whole_numbers(5), "C", at_end=True)
    with pytest.raises(AssertionError):
        in_child(lambda: (faulthandler.disable(), np.lib.stride_tricks.as_strided(x, (6,)).copy()))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_sweeps(dtype, arch):
    body = "x[...] = x + y\nreturn tg.row_max(y), tg.col_max(y), y[::-1, ::2] > 0"
    shapes = [(1, 1), (3, 7), (35, 67)]
    calls = [(whole_numbers(*shape, dtype=dtype), whole_numbers(*shape, dtype=dtype, seed=1)) for shape in shapes]
    check_fenced("x: Mut, y", body, calls, arch)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "body",
    [
        "x[...] = y + 1",
        "return x + y, tg.row_sum(x * y)",
        "return tg.concat([y[2:], x[:2]], 0) + x",
        "return tg.where(y > 0, tg.concat([x[17:], y[:17]], 0), x)",
        "x[...] = tg.concat([y[:, 3:], y[:, :3]])",
        "return tg.gather(x, tg.cast(y + 2, tg.i32), 0) + x",
    ],
)
def test_mixed_layouts(body):
    calls = [(whole_numbers(*shape).copy("F"), whole_numbers(*shape, seed=1)) for shape in [(40, 41), (5, 17_000)]]
    check_fenced("x: Mut, y", body, calls)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", [tg.f32, tg.bf16, tg.i8], ids=str)
def test_products(dtype, arch):
    def work():
        product = kernel("a, b", "return a @ b", arch)
        for rows, columns, order in [(1, 70, "F"), (19, 41, "F"), (19, 130, "C"), (53, 3, "C"), (53, 75, "F")]:
            a, b = whole_numbers(rows, 67), whole_numbers(67, columns)
            for at_end in False, True:
                got = product(fenced(a.astype(dtype.numpy), "C", at_end), fenced(b.astype(dtype.numpy), order, at_end))
                assert np.array_equal(got, a @ b)

    in_child(work)


@pytest.mark.parametrize("expression", ["x[rows]", "tg.sum(x[rows], 0)", "x @ x[rows].T", "tg.gather(x[0], rows)"])
def test_a_bad_index_is_never_followed(expression):
    def work():
        rows = np.zeros(70_000, np.int32)
        for rows[-1] in 2**30, -(2**30), 8:
            with pytest.raises(tg.BoundsError):
                kernel("x, rows", f"return {expression}")(fenced(whole_numbers(8, 8), "C", at_end=True), rows)

    in_child(work)


def ones(shape):
    return np.broadcast_to(np.float32(1), shape)


HUGE = 2**40


@pytest.mark.parametrize(
    ("expression", "first", "second", "result"),
    [
        ("x + y", (HUGE, 0), (1, 0), (HUGE, 0)),
        ("tg.sum(x)", (HUGE, 0), (), ()),
        ("tg.sum(x)", (2**30, 2**30, 0), (), ()),
        ("tg.argmax(x)", (HUGE, 0), (), ()),
        ("tg.exp(x - tg.row_max(x))", (HUGE, 0), (), (HUGE, 0)),
        ("x @ y", (HUGE, 0), (0, 0), (HUGE, 0)),
        ("x @ y", (0, HUGE), (HUGE, 5), (0, 5)),
        ("x @ y", (50, HUGE), (HUGE, 0), (50, 0)),
        ("x @ y", (HUGE, 0, 4), (4, 4), (HUGE, 0, 4)),
    ],
)
def test_an_empty_tensor_with_a_huge_axis_takes_no_time(expression, first, second, result):
    def work():
        assert np.shape(kernel("x, y", f"return {expression}")(ones(first), ones(second))) == result

    in_child(work)


@pytest.mark.parametrize(
    ("expression", "first", "second"),
    [("x + y", (HUGE, 1), (1, HUGE)), ("x @ y", (2**30, 1), (1, 2**30)), ("tg.col_sum(x)", (2**20, HUGE), ())],
)
def test_a_giant_result_is_refused(expression, first, second):
    def work():
        with pytest.raises(tg.ResourceError):
            kernel("x, y", f"return {expression}")(ones(first), ones(second))

    in_child(work)


def test_offsets_past_32_bits():
    def work():
        memory = np.frombuffer(mmap.mmap(-1, 2**32 + 2**20, mmap.MAP_PRIVATE), np.float32)
        x = np.lib.stride_tricks.as_strided(memory, (65, 40), (2**26, 4))  # only these pages are ever touched
        x[...] = y = whole_numbers(65, 40)
        kernel("x: Mut", "x[...] = x @ (x.T @ x) + x[::-1]")(x)
        assert np.array_equal(x, y @ (y.T @ y) + y[::-1])

    in_child(work)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.float64])
def test_short_rows_that_are_gathered_from_or_reversed(dtype, arch):
    """Whole registers are read, under a mask."""
    random, widths = np.random.default_rng(0), [1, 7, 16, 17, 31, 32, 33, 64, 65]
    calls = [(whole_numbers(2, n, dtype=dtype), random.integers(n, size=(2, 70))) for n in widths]
    check_fenced("x, index", "return tg.gather(x, index), x[:, ::-1] + 0, x[:, ::-3] + 0", calls, arch)
