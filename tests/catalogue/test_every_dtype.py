"""The operators, dtypes and special values that the tests of each family leave out."""

import math

import numpy as np
import pytest
from operator_checks import ALL, FLOATS, INTEGERS, SHAPE, assert_same, operand, over, rounded, sample, tile

import tegula as tg


def put_along(x, index, src):
    np.put_along_axis(copy := x.copy(), index, src, 1)
    return copy


def assembled(x):
    (copy := x.copy())[1:3, 4:7] = x[:2, :3]
    return copy


MOVES = [
    (lambda x, at: tg.concat([x.T, x[::-2].T]), lambda x, at: np.hstack([x.T, x[::-2].T])),
    (lambda x, at: tg.load(x, [-1, 17], [3, 4], pad=0), lambda x, at: np.pad(x, [(1, 0), (0, 2)])[:3, 17:]),
    (lambda x, at: tg.assemble(x.copy(), x[:2, :3], [1, 4]), lambda x, at: assembled(x)),
    (lambda x, at: tg.col_expand(x, x[2:3]), lambda x, at: np.tile(x[2], (5, 1))),
    (lambda x, at: tg.select(at > 2, x, x[::-1]), lambda x, at: np.where(at > 2, x, x[::-1])),
    (lambda x, at: tg.permute(x[None], [2, 0, 1]), lambda x, at: x[None].transpose(2, 0, 1)),
    (lambda x, at: tg.reshape(tg.slice(x, [1, 2], [4, 6]), [3, -1]), lambda x, at: x[1:5, 2:8].reshape(3, -1)),
    (lambda x, at: tg.set_validshape(tg.expand_clone(x[:1], x), [2, 18]), lambda x, at: x[[0, 0], :18]),
    (lambda x, at: tg.row_expand(x, x[:, 2:3]), lambda x, at: np.tile(x[:, 2:3], 19)),
    (lambda x, at: tg.where(at > 2, tg.transpose(x).T, x[::-1]), lambda x, at: np.where(at > 2, x, x[::-1])),
    (lambda x, at: tg.gather_row(x, at[1]), lambda x, at: x[at[1]]),
    (lambda x, at: tg.fillpad_expand(x, 0, [9, 30]), lambda x, at: np.pad(x, [(0, 4), (0, 11)])),
    (tg.gather, lambda x, at: np.take_along_axis(x, at, 1)),
    (lambda x, at: x[at[0]], lambda x, at: x[at[0]]),
    (lambda x, at: tg.scatter(x, at, x[::-1]), lambda x, at: put_along(x, at, x[::-1])),
]


@pytest.mark.sampled(3)
@over(ALL, tg.bool, tg.u64, tg.bf16, tg.f8e5m2)
def test_moving_changes_no_value(compare, dtype):
    compare(MOVES, sample(dtype), np.random.default_rng(0).integers(0, 5, SHAPE), signed_zeros=True)


@pytest.mark.parametrize("dtype", [tg.f8e4m3fn, tg.f8e5m2], ids=str)
def test_fp8_is_computed_in_f32_and_saturates(compare, dtype):
    table = [(tg.add, np.add), (tg.mul, np.multiply), (tg.div, np.divide), (tg.maximum, np.maximum)]
    table += [(lambda a, b: tg.row_max(a), lambda a, b: a.max(1, keepdims=True))]
    table = [(function, rounded(reference)) for function, reference in table]
    compare([*table, (lambda a, b: a < b, rounded(np.less))], sample(dtype, 1), sample(dtype, 2))


@over(FLOATS, tg.f16, tg.bf16, tg.f32)
def test_products_pass_nan_and_infinities_on(compare, dtype):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, *SHAPE)).astype(dtype.numpy)
    a[0, 18], a[1, 0], b[2, 5], b[3, 18] = math.inf, math.nan, -math.inf, 0

    def reference(a, b):
        return (a.astype(float)[:, None] * b.astype(float)).sum(-1).astype(dtype.accumulator.numpy)

    compare(
        [(lambda a, b: a @ b.T, reference), (lambda a, b: tg.gemv(a, b[3]), lambda a, b: reference(a, b)[:, 3])], a, b
    )


@over(INTEGERS, tg.i8, tg.u8, tg.i16, tg.u64)
def test_products_of_extreme_integers_wrap_in_the_accumulator(compare, dtype):
    wide = dtype.accumulator.numpy
    compare(
        [(lambda a, b: a @ b.T, lambda a, b: a.astype(wide) @ b.T.astype(wide))], sample(dtype, 1), sample(dtype, 2)
    )


@over([tg.bool, *INTEGERS], tg.u16)
def test_whole_numbers_in_the_operators_for_floats(compare, dtype):
    table = [(tg.div, np.divide), (lambda a, b: tg.fma(b, b, b), lambda a, b: b * b + b)]
    table += [(lambda a, b: tg.lrelu(a), lambda a, b: np.where(a > 0, a, a * np.float32(0.01)))]
    table += [(lambda a, b: tg.row_expand_div(a, b[:, 2:3]), lambda a, b: a / b[:, 2:3])]
    table += [(lambda a, b: tg.col_expand_div(a, b[1:2]), lambda a, b: a / b[1:2])]
    if dtype.is_integer:
        table += [(lambda a, b: tg.row_expand_expdif(b + 5, b[:, 2:3]), lambda a, b: np.exp(b + 5 - b[:, 2:3]))]
        table += [(lambda a, b: tg.col_expand_expdif(b + 5, b[1:2]), lambda a, b: np.exp(b + 5 - b[1:2]))]
    table = [(ours, lambda a, b, f=f: f(np.float32(a), np.float32(b))) for ours, f in table]
    table += [(lambda a, b, f=f: f(a), lambda a, b: a) for f in (tg.ceil, tg.round) if dtype.is_integer]
    compare(table, sample(dtype), np.random.default_rng(0).integers(0, 5, SHAPE).astype(dtype.numpy), rtol=1e-6)


def test_bools_in_the_forms_with_scalars_rows_and_parts(compare):
    table = [(tg.minimum, np.minimum), (lambda a, b: tg.isnan(a), lambda a, b: a & ~a)]
    table += [(lambda a, b: tg.cmps(a, False), lambda a, b: ~a), (lambda a, b: tg.xors(a, True), lambda a, b: ~a)]
    table += [(lambda a, b: tg.expands(a, True), lambda a, b: a | ~a)]
    for f, number in (tg.maximums, False), (tg.minimums, True), (tg.ands, True), (tg.ors, False), (tg.clamp, False):
        table.append((lambda a, b, f=f, number=number: f(a, number), lambda a, b: a))
    for name, f in {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.items():
        rows, columns, part = (getattr(tg, f"{form}_{name}") for form in ("row_expand", "col_expand", "part"))
        table.append((lambda a, b, g=rows: g(a, b[:, 2:3]), lambda a, b, f=f: f(a, b[:, 2:3])))
        table.append((lambda a, b, g=columns: g(a, b[1:2]), lambda a, b, f=f: f(a, b[1:2])))
        table.append((lambda a, b, g=part: g(a, b[:2]), lambda a, b, f=f: np.vstack([f(a[:2], b[:2]), a[2:]])))
    compare(table, sample(tg.bool, 1), sample(tg.bool, 2))


@over(FLOATS, tg.f16)
def test_quotients_and_remainders_of_floats(compare, dtype):
    table = [(lambda x: tg.rems(x, 0.75), lambda x: x % 0.75), (lambda x: tg.fmods(x, 2), lambda x: np.fmod(x, 2))]
    table += [(lambda x: tg.floordiv(x, 0.5), lambda x: x // 0.5)]
    compare([(function, rounded(reference)) for function, reference in table], operand(dtype), signed_zeros=True)


@over(ALL, tg.i16)
def test_places_elements_and_pipes(jit, dtype):
    @jit
    def route(x, rows, out: tg.Mut[tg.Tensor]):
        with tg.at():
            staged, kept = tg.create_tile([5, 19], x.dtype), tg.array.create(3, x.dtype)
            staged = tg.assemble(staged, tg.load(x, [0, 0], [5, 19]), [0, 0])
            tg.tpush_to_aiv(tg.assemble(tg.create_l1([5, 19], x.dtype), tg.move(staged, tg.Mem.Mat), [0, 0]))
            for _ in tg.split_aiv():
                part = tg.aiv_shard(whole := tg.tpop_from_aic())
                tg.tpush_to_aic(tg.move(part, tg.Mem.Vec))
                joined = tg.aic_gather(part)
                tg.tfree_to_aic(whole)
            tg.store(joined, [0, 0, 0], out)
            tg.store(back := tg.tpop_from_aiv(), [1, 0, 0], out)
            tg.tfree_to_aiv(back)
            tg.store(staged, [2, 0, 0], out)
            tg.scatter_update(out[3], tg.load(rows, [0], [8]), tile(x))
            kept = tg.array.update_element(kept, 1, tg.read(tile(x), [4, tg.dim(x, 1) - 1]))
            tg.write(out, [4, 0, 0], tg.array.get_element(kept, 1))
        tg.mscatter(x[1:], tg.arange(4) + 1, out[4])

    x, out = operand(dtype), np.zeros((5, *SHAPE), dtype.numpy)
    route(x, np.arange(5)[::-1], out)
    (last := x.copy())[0], last[0, 0] = 0, x[4, 18]
    assert_same(out, np.stack([x, x, x, x[::-1], last]))
