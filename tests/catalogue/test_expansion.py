"""The broadcasting forms, padding and partial operators."""

import numpy as np
import pytest
from operator_checks import NUMBERS, SHAPE, assert_same, operand, over, rounded, sample

import tegula as tg

FUSED = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "max": np.maximum, "min": np.minimum}


@over(NUMBERS, tg.i16, tg.bf16, tg.f32)
def test_row_and_column_forms(compare, dtype):
    references = {f"_{name}": function for name, function in FUSED.items()}
    references |= {"": lambda x, v: np.broadcast_to(v, x.shape), "_expdif": lambda x, v: np.exp(x - v)}
    if dtype.is_integer:
        del references["_div"], references["_expdif"]
    table = []
    for suffix, f in references.items():
        by_rows, by_columns = getattr(tg, f"row_expand{suffix}"), getattr(tg, f"col_expand{suffix}")
        table.append((lambda x, y, g=by_rows: g(x, y[:, 2:3]), rounded(lambda x, y, f=f: f(x, y[:, 2:3]))))
        table.append((lambda x, y, g=by_columns: g(x, y[1:2]), rounded(lambda x, y, f=f: f(x, y[1:2]))))
    compare(table, operand(dtype, 1), operand(dtype, 2), rtol=5e-7)


def test_a_wide_tile_with_one_valid_column_spreads(jit):
    x, v = sample(tg.f32), sample(tg.f32, 1, (5, 1))
    scaled = jit(lambda x, v: tg.row_expand_mul(tg.load(x, [0, 0], [8, 24]), tg.load(v, [0, 0], [8, 8])))
    with np.errstate(all="ignore"):
        assert_same(scaled(x, v), x * v)
    with pytest.raises(tg.ShapeError, match=r"\[5, 2\]"):
        scaled(x, x[:, :2])


def padded(x, shape, value):
    return np.pad(x, [(0, new - old) for new, old in zip(shape, x.shape)], constant_values=value)


@over(NUMBERS, tg.u8, tg.f16, tg.f64)
def test_clones_padding_and_parts(compare, dtype):
    table = [
        (lambda x: tg.expand_clone(x[:1], x), lambda x: np.broadcast_to(x[:1], SHAPE)),
        (lambda x: tg.expand_clone(x[:4, :1], [2, 4, 3]), lambda x: np.broadcast_to(x[:4, :1], (2, 4, 3))),
        (lambda x: tg.fillpad_expand(x, 7, [9, 30]), lambda x: padded(x, (9, 30), 7)),
        (lambda x: tg.fillpad_expand(x[2:3], 7, [3, 24]), lambda x: padded(x[[2, 2, 2]], (3, 24), 7)),
        (lambda x: tg.fillpad(x[:5, :19], 7), lambda x: x),
        (lambda x: tg.set_validshape(x, [2, 18]), lambda x: x[:2, :18]),
    ]
    for name in "add", "mul", "max", "min":

        def reference(x, f=FUSED[name]):
            out = x.copy()
            out[:3, :17] = f(x[:3, :17], x[2:, 2:])
            return out

        table.append((lambda x, g=getattr(tg, f"part_{name}"): g(x[2:, 2:], x), rounded(reference)))  # noqa: B008
    compare(table, operand(dtype))


def test_a_clone_is_a_copy_and_keeps_a_ragged_axis(jit):
    @jit
    def clone(x):
        copy = tg.expand_clone(x, [2, 3])
        copy[0] = 9
        return copy, tg.expand_clone(tg.load(x, [0], [8]), [2, 8])

    copy, repeated = clone(np.arange(3))
    assert copy.tolist() == [[9, 9, 9], [0, 1, 2]]
    assert repeated.tolist() == [[0, 1, 2]] * 2


def test_a_run_time_size_of_one_expands_too(jit):
    expand, x = jit(lambda x, n: tg.fillpad_expand(x[:n], 9, [3])), np.float32([1, 2, 3])
    assert [expand(x, n).tolist() for n in range(4)] == [[9, 9, 9], [1, 1, 1], [1, 2, 9], [1, 2, 3]]
