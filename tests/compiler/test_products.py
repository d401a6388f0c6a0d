"""Each kernel for products, on each instruction set that runs here, against NumPy."""

import numpy as np
import pytest
from kernel_tools import ARCHS, assert_same, check_against_numpy, kernel, whole_numbers
from layouts import laid_out

import tegula as tg

PATHS = {  # rows, inner size, columns, and the layout of the right operand
    "one row, along": (1, 131, 70, "transposed"),
    "one row, across": (1, 131, 70, "dense"),
    "one row, few columns": (1, 1031, 7, "dense"),
    "few rows, along": (3, 67, 41, "transposed"),
    "some rows, along": (19, 67, 41, "transposed"),
    "some rows, across": (19, 67, 130, "dense"),
    "few columns": (100, 67, 3, "dense"),
    "packed": (53, 2051, 270, "dense"),
    "packed and transposed": (53, 67, 75, "transposed"),
    "some rows, across, in stages": (7, 515, 260, "dense"),
    "few results, in stages": (37, 4099, 35, "dense"),
    "the left one packed": (109, 1030, 391, "transposed"),
}


def operand(shape, dtype, seed):
    """Integers cover their whole range."""
    if dtype.is_float:
        return whole_numbers(*shape, dtype=dtype.numpy, seed=seed)
    return np.random.default_rng(seed).integers(dtype.low, dtype.high, shape, dtype.numpy, endpoint=True)


def expected(a, b):
    """Integers wrap."""
    wide = np.float64 if a.dtype.kind not in "iu" else np.int64 if a.itemsize == 8 else np.int32
    with np.errstate(invalid="ignore"):
        return a.astype(wide) @ b.astype(wide)


def check_path(path, dtype, arch):
    rows, inner, columns, layout = PATHS[path]
    product = kernel("a, b", "return a @ b", arch)
    for size in inner, 0:
        a, b = operand((rows, size), dtype, 0), laid_out(operand((size, columns), dtype, 1), layout)[0]
        assert np.array_equal(product(a, b), expected(a, b))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [tg.f32, tg.bf16, tg.i8], ids=str)
@pytest.mark.parametrize("arch", ARCHS)
def test_each_path(arch, dtype, path):
    check_path(path, dtype, arch)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("path", ["few rows, along", "some rows, across", "packed and transposed"])
@pytest.mark.parametrize("dtype", [tg.f64, tg.f16, tg.f8e4m3fn, tg.u8, tg.i16, tg.i32, tg.i64], ids=str)
def test_other_dtypes(dtype, path):
    check_path(path, dtype, "host")


@pytest.mark.parametrize("rows", [3, 53])
@pytest.mark.parametrize("view", [np.flip, lambda x: x[::2, ::2], lambda x: np.broadcast_to(x[:1], x.shape)])
def test_negative_stepped_and_zero_strides(view, rows):
    a, b = (view(whole_numbers(*shape, dtype=tg.bf16.numpy)) for shape in [(2 * rows, 70), (70, 90)])
    assert_same(kernel("a, b", "return a @ b")(a, b), expected(a, b))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [tg.f32, tg.bf16], ids=str)
def test_what_lies_past_the_edge_stays_out(dtype, path):
    """NaN surrounds the operands, and their last elements are infinite, which a padding of zeros would spoil."""
    rows, inner, columns, layout = PATHS[path]
    a = np.full((rows + 1, inner + 5), np.nan, dtype.numpy)[:rows, :inner]
    b = np.full((inner + 5, columns + 5), np.nan, dtype.numpy, "F" if layout == "transposed" else "C")[:inner, :columns]
    a[...], b[...] = 1, 2
    b[-1, -1] = np.inf
    if rows > 1:
        a[-1, -1] = np.inf
    assert_same(kernel("a, b", "return a @ b")(a, b), expected(a, b))


@pytest.mark.parametrize("rows", [2, 53])
@pytest.mark.parametrize(
    "body",
    [
        "c += a @ b",
        "return tg.matmul_acc(c * 2, a, b) - c",
        "return (a + 1) @ (b + 1)",
        "return tg.cast(a, tg.f64) @ tg.cast(b, tg.f64)",
        "return a @ b[0] + a[0, 0] @ b",
    ],
)
def test_batches_accumulators_and_fused_operands(body, rows):
    arguments = whole_numbers(2, 3, rows, 37), whole_numbers(3, 37, 45), whole_numbers(2, 3, rows, 45)
    check_against_numpy("a, b, c: Mut", body, [arguments])


@pytest.mark.parametrize(
    "body",
    [
        "c += a @ b",
        "c[...] = (a @ b + b[0] + 1) * a[..., :1] - 3 * c * c",
        "c[:, 1:, 2:] = (a @ b)[:, :-1, :-2]",
        "c[:1] = (a @ b)[:1]",
        "for i in tg.spmd(2):\n    c[i] = c[i] @ b[:c.shape[2]]",
        "for i in tg.spmd(2):\n    t = a[i] @ b\n    c[i] = t\n    a[i, :, :50] = t[:, :50]",
    ],
)
def test_results_are_stored_a_register_tile_at_a_time(body):
    sizes = (53, 1100, 330), (48, 330, 256), (61, 100, 80)
    calls = [(whole_numbers(2, m, k), whole_numbers(k, n), whole_numbers(2, m, n)) for m, k, n in sizes]
    check_against_numpy("a: Mut, b, c: Mut", body, calls)


@pytest.mark.parametrize(
    "body",
    [
        "for i in tg.spmd(50):\n    x[i] = (ws[i % 3] @ ws[0])[i]",
        "for i in tg.spmd(3):\n    for _ in range(3):\n        ws[i][...] = (ws[i] @ ws[i]) % 3",
        "for i in tg.spmd(50):\n    x[i] = (ws[0] @ (ws[1] * x[i, 0]))[i]",
        "for w in ws:\n    for i in tg.spmd(50):\n        x[i : i + 1] += ws[0][:1] @ ws[1].T\n    ws[0][...] += w",
    ],
)
def test_a_packed_operand_is_not_kept_when_it_changes(body):
    tensors = [whole_numbers(50, 50, seed=seed) for seed in range(4)]
    check_against_numpy("x: Mut, ws: MutList", body, [(tensors[0], tensors[1:])])


def tiled(steps="0, a.shape[1], 32", left="tg.load(a, [i * 16, k], [16, 32])"):
    body = f"""
        out = tg.create_tensor([a.shape[0], b.shape[1]], tg.f32)
        for i in tg.spmd(tg.cdiv(a.shape[0], 16)):
            acc = tg.full([16, 48], 0.0, tg.f32)
            for k in range({steps}):
                acc = tg.matmul_acc(acc, {left}, tg.load(b, [k, 0], [32, 48]))
            tg.store(acc, [i * 16, 0], out)
        return out
    """
    return kernel("a, b", body)


A, B = whole_numbers(40, 100), whole_numbers(100, 45)


@pytest.mark.parametrize("steps", [(32, 100, 32), (5, 60, 32), (0, 200, 32), (0, 100, 16), (0, 100, 40), (90, -1, -32)])
def test_a_loop_of_products_covers_just_its_slices(steps):
    product = tiled(", ".join(map(str, steps)))
    assert_same(product(A, B), sum(A[:, k : k + 32] @ B[k : k + 32] for k in range(*steps)))


@pytest.mark.parametrize(
    ("left", "whole"),
    [
        ("tg.load(a, [i * 16, k], [16, 32]) * k", A * (np.arange(100) // 32 * 32)),
        (
            "tg.load(a, [i * 16, k], [16, 32]) - tg.row_sum(tg.load(a, [i * 16, 0], [16, 8]))",
            A - A[:, :8].sum(1, keepdims=True),
        ),
        ("tg.load(tg.concat([a[3:], a[:3]], 0), [i * 16, k], [16, 32])", np.roll(A, -3, 0)),
        ("tg.load(a @ b @ b.T % 3, [i * 16, k], [16, 32])", A @ B @ B.T % 3),
    ],
    ids=["scaled", "reduced", "joined", "multiplied"],
)
def test_a_loop_of_products_with_a_computed_operand(left, whole):
    assert_same(tiled(left=left)(A, B), whole @ B)


@pytest.mark.parametrize("columns", [(), (2,)])
def test_a_long_inner_axis_does_not_stall_the_sum(columns):
    """An f32 stops counting at 2^24."""
    a, b = (np.broadcast_to(np.float32(1), shape) for shape in [(2**25,), (2**25, *columns)])
    np.testing.assert_allclose(kernel("a, b", "return a @ b")(a, b), 2**25, rtol=1e-4)


@pytest.mark.parametrize("dtype", [tg.f32, tg.bf16, tg.i8], ids=str)
def test_many_tiny_products(jit, dtype):
    def product(a, b):
        return a @ b

    for left, right in ((1030, 3), (3, 2)), ((270, 4, 4), (270, 4, 4)), ((40, 5, 9), (40, 9, 16)):
        a, b = operand(left, dtype, 0), operand(right, dtype, 1)
        assert np.array_equal(jit(product)(a, b), expected(a, b))
