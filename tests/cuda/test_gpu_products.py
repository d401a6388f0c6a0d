"""Products on a GPU, against NumPy. The operands are small integers, so every sum is exact."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tegula as tg

BF16 = ml_dtypes.bfloat16
Mut = tg.Mut[tg.Tensor]


@pytest.fixture(params=["sm_80", "sm_90"])
def on_gpu(request, gpu):
    if request.config.option.gpu and request.param == "sm_90":
        return lambda function: tg.jit(function).on("cuda")
    return lambda function: tg.jit(function).on("cuda", arch=request.param)


def numbers(*shape, dtype=BF16, seed=0):
    low = 0 if np.dtype(dtype).kind == "u" else -3
    return np.random.default_rng([seed, *shape]).integers(low, 4, shape).astype(dtype)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def among_nans(x, before=(0, 0), after=(3, 8)):
    """The same matrix inside a larger one, whose other elements would spoil any sum."""
    around = np.full([first + size + last for first, size, last in zip(before, x.shape, after)], np.nan, x.dtype)
    inside = around[tuple(slice(first, first + size) for first, size in zip(before, x.shape))]
    inside[...] = x
    return inside


def tiled(a, b, out: Mut, BM: tg.Const[int], BN: tg.Const[int], precision: tg.Const[str | None] = None):
    for i, j in tg.spmd(tg.cdiv(out.shape[0], BM), tg.cdiv(out.shape[1], BN)):
        total = tg.full([BM, BN], 0, a.dtype.accumulator)
        for k in range(0, a.shape[1], 32):
            left, right = tg.load(a, [i * BM, k], [BM, 32]), tg.load(b, [k, j * BN], [32, BN])
            total = tg.matmul_acc(total, left, right, precision=precision)
        tg.store(total, [i * BM, j * BN], out)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "dtype", [BF16, np.float16, np.int8, np.uint8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float32]
)
def test_every_type_and_transposition(on_gpu, dtype):
    function, a, b = on_gpu(tiled), numbers(144, 304, dtype=dtype), numbers(304, 80, dtype=dtype)
    for left, right in itertools.product((a, a.T.copy().T), (b, b.T.copy().T)):
        out = np.zeros((144, 80), tg.DType(np.dtype(dtype)).accumulator.numpy)
        function(left, right, out, 128, 64, "tf32" if dtype is np.float32 else None)
        np.testing.assert_array_equal(out, exact(a, b))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("tile", [(128, 256), (256, 128), (96, 80), (16, 64), (40, 24), (300, 300), (2, 256)], ids=str)
def test_tiles_of_any_size(on_gpu, tile):
    a, b, out = numbers(270, 136), numbers(136, 264), np.zeros((270, 264), BF16)
    on_gpu(tiled)(among_nans(a), among_nans(b), out, *tile)
    np.testing.assert_array_equal(out, exact(a, b).astype(BF16))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.int64])
def test_types_without_tensor_cores(on_gpu, dtype):
    function, a, b = on_gpu(tiled), numbers(132, 70, dtype=dtype), numbers(70, 132, dtype=dtype)
    for left, right, tile in (a, b, (128, 128)), (a.T.copy().T, b.T.copy().T, (64, 40)):
        function(left, right, out := np.zeros((132, 132), tg.DType(np.dtype(dtype)).accumulator.numpy), *tile)
        np.testing.assert_array_equal(out, exact(a, b))


def test_f32_is_not_rounded_unasked(on_gpu):
    x = np.full((128, 128), 1 + 2**-12, np.float32)
    np.testing.assert_array_equal(on_gpu(lambda a, b: a @ b)(x, np.eye(128, dtype=np.float32)), x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "sizes", [(130, 301, 70), (70, 33, 9), (1, 1000, 50), (3, 777, 40), (90, 600, 2), (20, 9000, 24)], ids=str
)
def test_misaligned_and_skinny_operands(on_gpu, sizes):
    (rows, inner, columns), function = sizes, on_gpu(lambda a, b: a @ b)
    a, b = numbers(rows, inner), numbers(inner, columns)
    for left, right in (among_nans(a, (1, 1)), among_nans(b, (0, 3))), (a, b.T.copy().T):
        np.testing.assert_array_equal(function(left, right), exact(a, b))


def test_an_empty_inner_axis_and_batches(on_gpu):
    function = on_gpu(lambda a, b: a @ b + 1)
    for left, right in ((70, 0), (0, 70)), ((3, 70, 40), (3, 40, 72)), ((50, 4, 6), (6, 5)):
        a, b = numbers(*left), numbers(*right)
        np.testing.assert_array_equal(function(a, b), exact(a, b) + 1)


def test_a_view_hides_the_rest_of_its_tensor(on_gpu):
    """The copy engine knows only the whole tensor's bounds."""

    def first_rows(a, b, count: int):
        return a[:, :count] @ b[:count]

    a, b = numbers(128, 320), numbers(320, 128)
    a[:, 201:], b[201:] = np.nan, np.inf
    np.testing.assert_array_equal(on_gpu(first_rows)(a, b, 201), exact(a[:, :201], b[:201]))


def chain(x, pages, table, limit: float, out: Mut):
    """Each page is used twice, the second time with a product as the left operand."""
    for i in tg.spmd(tg.cdiv(x.shape[0], 128)):
        rows, total = tg.load(x, [i * 128, 0], [128, 64]), tg.full([128, 64], 0.0)
        for n in range(table.shape[0]):
            page = tg.load(pages, [table[n], 0, 0], [48, 64])
            total = tg.matmul_acc(total, tg.cast(tg.clamp(tg.matmul(rows, page, b_trans=True), -4, 4), tg.bf16), page)
            if limit > 0 and tg.amax(total) > limit:
                break
        tg.store(total, [i * 128, 0], out)


def chained(x, pages, table, limit):
    out = np.zeros(x.shape)
    for total, rows in zip(np.split(out, range(128, len(x), 128)), np.split(x, range(128, len(x), 128))):
        for page in pages[table]:
            total += exact(np.clip(exact(rows, page.T), -4, 4), page)
            if total.max() > limit > 0:
                break
    return out


def unbroken_chain(x, pages, table, out: Mut):
    chain(x, pages, table, 0.0, out)


def test_pages_found_through_a_table(on_gpu):
    x, pages, table = numbers(700, 64), numbers(6, 41, 64), np.array([5, 0, 3, 3, 1, 2, 4], np.int32)
    function, out = on_gpu(unbroken_chain), np.zeros((700, 64), np.float32)
    with pytest.raises(tg.BoundsError, match="index 9"):
        function(x, pages, np.where(table == 1, 9, table), out)
    function(x, pages, table, out)
    np.testing.assert_array_equal(out, chained(x, pages, table, 0))


def test_a_loop_that_its_products_end(on_gpu):
    x, pages, table = numbers(300, 64), numbers(6, 48, 64), np.arange(12, dtype=np.int32) % 6
    on_gpu(chain)(x, pages, table, 400.0, out := np.zeros((300, 64), np.float32))
    np.testing.assert_array_equal(out, chained(x, pages, table, 400))
    assert not np.array_equal(out, chained(x, pages, table, 0))


def test_a_pipelined_loop_sees_its_own_stores(on_gpu):
    def powers(x: Mut, w):
        with tg.at():
            for n in range(x.shape[0] - 1):
                tg.store(
                    tg.clamp(tg.load(x, [n, 0, 0], [64, 64]) @ tg.load(w, [0, 0], [64, 64]), -3, 3), [n + 1, 0, 0], x
                )

    x, w = numbers(6, 64, 64), numbers(64, 64)
    expected = list(itertools.accumulate(x[1:], lambda last, _: np.clip(exact(last, w), -3, 3), initial=x[0]))
    on_gpu(powers)(x, w)
    np.testing.assert_array_equal(x, expected)


def test_operands_stream_once_and_without_bank_conflicts(on_gpu, gpu):
    if gpu is None:
        pytest.skip("only the emulator counts")
    a, b, out = map(tg.to_device, (numbers(128, 512), numbers(512, 256), np.zeros((128, 256), BF16)))
    on_gpu(tiled)(a, b, out, 128, 256)
    tg.synchronize()
    counted = gpu.contexts[0].statistics[-1]
    assert counted.loaded_bytes == 2 * 512 * (128 + 256) and counted.bank_conflicts == 0
    assert counted.stored_bytes == 32 * counted.stored_sectors == 2 * 128 * 256
