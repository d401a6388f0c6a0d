"""Operators that each work alone, in combinations that random programs have shown to need care."""

import ml_dtypes
import numpy as np
import pytest

import tegula as tg

RNG = np.random.default_rng(0)


def test_one_number_of_each_pair(jit):
    @jit
    def seconds(x, wanted, out: tg.Mut[tg.Tensor]):
        if wanted[0] > 0:
            for i in tg.spmd(9):
                pairs = tg.cast(tg.load(x, [i * 32], [32]), tg.f4e2m1x2)
                tg.store(tg.cast(pairs, tg.i16)[1::2], [i * 16], out)

    x, out = RNG.integers(-4, 5, 260).astype(ml_dtypes.bfloat16), np.zeros(130, np.int16)
    seconds(x, np.ones(1), out)
    assert (out == x[1::2]).all()


def test_a_block_sorts_more_than_its_fast_memory_holds(jit):
    @jit
    def largest(x, out: tg.Mut[tg.Tensor]):
        with tg.at():
            out[...] = tg.topk(x, 64)[0]

    x, out = RNG.integers(-99, 99, (300, 64)).astype(np.int8), np.zeros((300, 64), np.int8)
    largest(x, out)
    assert (out == np.sort(x)[:, ::-1]).all()


def test_a_long_row_is_sorted(jit):
    x = RNG.integers(0, 999, (1, 9000)).astype(np.uint16)
    assert (jit(lambda x: tg.sort(x)[1])(x) == np.argsort(x, kind="stable")).all()


def test_both_sides_of_a_mixed_kernel_run_one_loop(jit):
    @jit
    def last_gathered(x, index, start, steps: int, out: tg.Mut[tg.Tensor]):
        with tg.at():
            tile = tg.load(x, [0, start[0]], [8, 8])
            for k in range(steps):
                tile = tg.mgather(x, tg.load(index, [start[0], k], [8, 8]), "elem", "wrap")
            with tg.split_aiv():
                joined = tg.aic_gather(tg.aiv_shard(tile))
            tg.store(joined, [0, 0], out)

    x, index, out = RNG.normal(size=(9, 9)), RNG.integers(-99, 99, (8, 9)), np.zeros((8, 8))
    last_gathered(x, index, np.int32([0]), 2, out)
    assert (out == x.ravel()[index[:, 1:] % 81]).all()


def test_a_size_chooses_from_a_list(jit):
    xs = list(RNG.normal(size=(3, 4, 32)).astype(np.float32))
    assert (jit(lambda xs, m: xs[m.shape[0]] * 2)(xs, np.ones(2)) == xs[2] * 2).all()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_product_of_tiles_that_lie_far_outside(gpu, arch):
    @tg.jit
    def product(a, k: int):
        return tg.load(a, [0, k * 64], [64, 64]) @ tg.load(a, [k * 64, 0], [64, 64])

    a, product = np.ones((64, 64), ml_dtypes.bfloat16), product.on("cuda", arch=arch)
    assert [product(a, k).max() for k in (0, 1, 2**25, 2**26, 2**50)] == [64, 0, 0, 0, 0]


def test_one_column_of_a_carried_tile_changes(jit):
    """On a GPU, the threads of the other columns must not read that one meanwhile."""

    @jit
    def running(x, out: tg.Mut[tg.Tensor]):
        with tg.at():
            tile = tg.load(x, [0, 0], [64, 64])
            for k in range(x.shape[1]):
                tile = tg.part_max(tile, tg.load(x, [0, k], [64, 1]))
            tg.store(tile, [0, 0], out)

    x, out = RNG.normal(size=(2, 60, 5)).astype(np.float32)
    running(x, out)
    assert (out == np.column_stack([x.max(1), x[:, 1:]])).all()


def test_more_unchanging_operands_than_shared_memory_holds(gpu):
    @tg.jit
    def products(x, weights, out: tg.Mut[tg.Tensor]):
        with tg.at():
            for i in range(x.shape[0]):
                rows = tg.load(x, [i, 0, 0], [64, 256])
                parts = [rows @ tg.load(weights, [k, 0, 0], [256, 64]) for k in range(6)]
                tg.store(sum(parts), [i, 0, 0], out)

    x, weights = (RNG.integers(-3, 4, shape).astype(np.float16) for shape in [(2, 64, 256), (6, 256, 64)])
    products.on("cuda", arch="sm_80")(x, weights, out := np.zeros((2, 64, 64), np.float32))
    assert (out == np.float32(x) @ np.float32(weights).sum(0)).all()


def test_a_product_of_a_very_tall_tile(gpu):
    @tg.jit
    def product(a, b, out: tg.Mut[tg.Tensor]):
        with tg.at():
            tg.store(tg.load(a, [0, 0], [4096, 4]) @ tg.load(b, [0, 0], [4, 4]), [0, 0], out)

    a, b = (RNG.integers(-3, 4, (rows, 4)).astype(np.float16) for rows in (600, 4))
    product.on("cuda", arch="sm_90")(a, b, out := np.zeros_like(a))
    assert (out == a @ b).all()
