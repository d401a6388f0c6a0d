"""Products of matrices.

The operands share one dtype, and leading axes broadcast. The result is the accumulator: f32, f64, or an integer of at
least 32 bits. Subnormal values may be flushed to zero. `precision="tf32"` permits a target to round f32 operands to 10
bits of mantissa. Tiles that are placed must be in `Left` and `Right`, or in `Mat`; the result is then in `Acc`.
"""

from __future__ import annotations

from dataclasses import replace

from tegula.catalog.broadcast import joint_axes, meet, spread
from tegula.catalog.phases import hand_over
from tegula.catalog.shapes import transpose
from tegula.catalog.spaces import AccPhase, Mem
from tegula.catalog.values import (
    Array,
    Value,
    array,
    as_dtype,
    braces,
    constant_flag,
    describe,
    one_of,
    operator,
    require_length,
    require_space,
    result,
    rounded,
    unit,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, ZERO, Expr, const
from tegula.types.dtypes import bool_, f32
from tegula.types.errors import CompileError, DTypeError, ShapeError


def _matrix(value: Value, transposed: Value, side: int) -> Array:
    """An operand with at least two axes, rounded to its dtype. A vector is a row on the left, a column on the right."""
    x = array(value, "an operand of a product")
    if not x.rank:
        raise ShapeError(f"an operand of a product needs at least one axis, but it is {describe(x)}", "use *")
    require_space(x, Mem.Right if side else Mem.Left, f"the {'right' if side else 'left'} operand")
    x = rounded(x)
    if x.rank == 1:
        return x.viewed([x.axes[0], unit(x.is_tile)] if side else [unit(x.is_tile), x.axes[0]], [AXES[1 - side]])
    return transpose(x) if constant_flag(transposed, "a_trans or b_trans") else x


def _product(start: Array | None, left: Value, right: Value, a_trans: Value, b_trans: Value, precision: Value) -> Array:
    one_of(precision, (None, "f32", "tf32"), "precision")
    a, b = _matrix(left, a_trans, 0), _matrix(right, b_trans, 1)
    if a.dtype is not b.dtype or a.dtype is bool_:
        message = f"the operands of a product must share one numeric dtype, not {a.dtype} and {b.dtype}"
        raise DTypeError(message, "convert one with tg.cast")
    dtype = a.dtype.accumulator
    inner, agree = meet(a.axes[-1], b.axes[-2], broadcast=False)
    require_length(inner, "the inner axis of this product")
    message = f"cannot multiply {braces(a.axes)} by {braces(b.axes)}: {{}} columns meet {{}} rows"
    sizes = *a.extents, *b.extents, a.extents[-1], b.extents[-2]
    current().check(agree, ShapeError, message, *sizes, hint="a_trans= and b_trans= transpose an operand")
    axes = [*joint_axes([a.axes[:-2], b.axes[:-2]], "the leading axes"), a.axes[-2], b.axes[-1]]
    vectors = [len(axes) - 2 + side for side, x in enumerate((left, right)) if x.rank == 1]
    kept = [k for k in range(len(axes)) if k not in vectors]
    initial: Expr = const(0, dtype)
    if start is not None:
        if start.dtype is not dtype or start.rank > len(kept):
            message = f"the accumulator must be {dtype} with at most {len(kept)} axes, but it is {describe(start)}"
            error = ShapeError if start.dtype is dtype else DTypeError
            raise error(message, f"make it with tg.full(..., tg.{dtype})")
        joint = joint_axes([start.axes, [axes[k] for k in kept]], "the shapes of the accumulator and the product")
        for k, axis in zip(kept, joint):
            axes[k] = axis
        for x in a, b:  # a tensor that the other operand broadcast must still match a tile
            joint_axes([x.axes[:-2], axes[:-2]], "the leading axes")
        initial = arrays.view(spread(start, joint), tuple(axis.extent for axis in axes), [AXES[k] for k in kept])
    *batch, rows, columns = axes
    rounding = "tf32" if precision == "tf32" and a.dtype is f32 else None
    product = arrays.dot(spread(a, [*batch, rows, inner]), spread(b, [*batch, inner, columns]), initial, rounding)
    made = result(product, dtype, axes, a.is_tile or b.is_tile or (start is not None and start.is_tile))
    if any(x is not None and x.space for x in (start, left, right)) and made.is_tile:
        made = replace(made, space=Mem.Acc)
    return made.viewed(
        [made.axes[k] for k in kept], [AXES[kept.index(k)] if k in kept else ZERO for k in range(len(axes))]
    )


def _accumulator(acc: Value) -> Array:
    require_space(array(acc, "the accumulator"), Mem.Acc, "the accumulator")
    return array(acc)


def _bias(bias: Value, a: Value) -> Array:
    """One row, in the dtype of the accumulator."""
    row, dtype = array(bias, "the bias"), array(a, "an operand of a product").dtype.accumulator
    require_space(row, Mem.Bias, "the bias")
    if not all(axis.decide_unit() for axis in row.axes[:-1]):
        raise ShapeError("the bias must be one row, [N] or [1, N]", "tg.matmul_acc adds a whole matrix")
    if row.dtype.accumulator is not dtype:
        raise DTypeError(f"a bias of {row.dtype} does not go with a product in {dtype}", "convert it with tg.cast")
    if row.expr.dtype is dtype:
        return replace(row, dtype=dtype)
    return replace(result(scalar.cast(row.expr, dtype), dtype, row.axes, row.is_tile), space=row.space)


def _matrix_vector(start: Array | None, a: Value, b: Value, acc_phase: Value) -> Array:
    phase = one_of(acc_phase, AccPhase, "acc_phase")
    if all(array(x, "an operand of a product").rank > 1 for x in (a, b)):
        rows, columns = a.extents[-2], b.extents[-1]
        message = "gemv needs one row on the left or one column on the right, but there are {} and {}"
        current().check((rows <= 1) | (columns <= 1), ShapeError, message, rows, columns, hint="use tg.matmul")
    if phase is AccPhase.Final:
        hand_over(1)
    made = _product(start, a, b, False, False, None)
    if phase is AccPhase.Unspecified:
        return made
    if not made.is_tile:
        raise DTypeError("a phased product takes tiles, not tensors", "tg.load them, or leave out acc_phase")
    return replace(made, space=Mem.Acc, phase=const(phase.value))


def _converted(made: Array, out_dtype: Value) -> Array:
    dtype = made.dtype if out_dtype is None else as_dtype(out_dtype)
    if dtype is made.dtype:
        return made
    return replace(result(scalar.cast(made.expr, dtype), dtype, made.axes, made.is_tile), space=made.space)


@operator
def matmul(
    a: Value, b: Value, a_trans: Value = False, b_trans: Value = False, out_dtype: Value = None, precision: Value = None
) -> Array:
    """`a @ b`, converted to `out_dtype` if that is given. `a_trans` and `b_trans` transpose an operand."""
    return _converted(_product(None, a, b, a_trans, b_trans, precision), out_dtype)


@operator
def matmul_acc(
    acc: Value,
    a: Value,
    b: Value,
    a_trans: Value = False,
    b_trans: Value = False,
    out_dtype: Value = None,
    precision: Value = None,
) -> Array:
    """`acc + a @ b`, with the keywords of `matmul`."""
    return _converted(_product(_accumulator(acc), a, b, a_trans, b_trans, precision), out_dtype)


@operator
def matmul_bias(
    a: Value,
    b: Value,
    bias: Value,
    a_trans: Value = False,
    b_trans: Value = False,
    out_dtype: Value = None,
    precision: Value = None,
) -> Array:
    """`a @ b + bias`. The bias is one row, of the accumulator's dtype or a narrower one; if placed, in `Bias`."""
    return _converted(_product(_bias(bias, a), a, b, a_trans, b_trans, precision), out_dtype)


@operator
def batch_matmul(
    a: Value, b: Value, a_trans: Value = False, b_trans: Value = False, out_dtype: Value = None, precision: Value = None
) -> Array:
    """`matmul` of matrices, at least one of them with leading axes."""
    if max(ranks := [array(x, "an operand of a product").rank for x in (a, b)]) < 3 or min(ranks) < 2:
        raise ShapeError(
            f"batch_matmul takes batches of matrices, not {describe(a)} and {describe(b)}", "use tg.matmul"
        )
    return matmul(a, b, a_trans, b_trans, out_dtype, precision)


@operator
def gemv(a: Value, b: Value, acc_phase: Value = AccPhase.Unspecified) -> Array:
    """`a @ b`, where `a` is one row or `b` one column, with or without that axis. For `acc_phase`, see `AccPhase`."""
    return _matrix_vector(None, a, b, acc_phase)


@operator
def gemv_acc(acc: Value, a: Value, b: Value, acc_phase: Value = AccPhase.Unspecified) -> Array:
    """`acc + gemv(a, b)`. A `Partial` accumulator needs a phase here too, and a `Final` one cannot go on."""
    start = array(acc, "the accumulator")
    if acc_phase is not AccPhase.Unspecified:
        is_open = scalar.ne(start.phase, AccPhase.Final.value)
        hint = "give AccPhase.Final to the last product only"
        current().check(is_open, CompileError, "the accumulator is Final already", hint=hint)
        start = replace(start, phase=ZERO)
    return _matrix_vector(_accumulator(start), a, b, acc_phase)


@operator
def gemv_bias(a: Value, b: Value, bias: Value, acc_phase: Value = AccPhase.Unspecified) -> Array:
    """`gemv(a, b) + bias`, with the bias of `matmul_bias`."""
    return _matrix_vector(_bias(bias, a), a, b, acc_phase)
