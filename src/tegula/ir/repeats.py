"""Arrays in which neighbours share one element of a source: the byte that they are packed in, or a block's scale.

They are gathers whose index is an iota divided by a constant, so every target can compute them.
"""

from __future__ import annotations

from collections.abc import Sequence

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.expr import AXES, ONE, ZERO, Expr, Shape, nodes
from tegula.types.dtypes import i64


def separated(formula: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` such that `formula` is `whole * divisor + rest`, with as few terms in `rest` as can be."""
    terms = polynomial.terms(formula)
    whole = {factors: scale // divisor for factors, scale in terms.items() if not factors or scale % divisor == 0}
    return (quotient := polynomial.total(whole)), formula - quotient * divisor


def moving(formula: Expr) -> list[int]:
    """The axes along which a formula changes."""
    return [number for number, axis in enumerate(AXES) if axis in formula.free]


def divided_view(source: Expr, shape: Shape, indices: Sequence[Expr], axis: int, divisor: int) -> Expr:
    """As `arrays.view`, but the index along `axis` of the source is `indices[axis] // divisor`."""
    indices = arrays.at(indices, arrays.positions(shape))
    whole, rest = separated(indices[axis], divisor)
    if not (numbers := moving(rest)):
        return arrays.view(source, shape, arrays.replaced(indices, axis, whole + rest // divisor))
    number, own = numbers[0], AXES[numbers[0]]
    step = (polynomial.coefficient(rest, own) or ZERO).value or 0
    if numbers[1:] or step <= 0 or any(own in index.free for index in arrays.replaced(indices, axis, whole)):
        return _along_a_new_axis(source, shape, indices, axis, divisor)
    first = rest - own * step
    phase, size = first % divisor, shape[number]
    count = scalar.cdiv(phase + (size - 1) * step + 1, divisor)
    count = count if phase is ZERO and step == 1 else scalar.select(size > 0, scalar.maximum(count, 0), 0)
    start = whole + first // divisor
    part = arrays.view(source, arrays.replaced(shape, number, count), arrays.replaced(indices, axis, start + own))
    return arrays.gather(part, arrays.fill(shape, phase + own * step) // divisor, number)


def _along_a_new_axis(source: Expr, shape: Shape, indices: Shape, axis: int, divisor: int) -> Expr:
    rank = len(shape)
    lines = arrays.view(source, (*shape, source.shape[axis]), arrays.replaced(indices, axis, AXES[rank]))
    picked = arrays.gather(lines, arrays.fill((*shape, ONE), indices[axis]) // divisor, rank)
    return arrays.view(picked, shape, [*AXES[:rank], ZERO])


def division(x: Expr) -> tuple[Expr, int] | None:
    """The formula in `AXES` and the divisor, if `x` is an iota's quotient or remainder by a constant."""
    if x.op not in ("floordiv", "mod") or x.args[0].op != "fill" or x.dtype is not i64:
        return None
    divisor = x.args[1].value
    return (x.args[0].args[0], divisor) if divisor is not None and 0 < divisor <= 1 << 16 else None


def parts_of(x: Expr) -> tuple[Expr, int, Expr] | None:
    """If a cast picks the parts of integers in turn, low part first: those, the axis, and the number of the part."""
    (shifted,) = x.args
    if shifted.op != "shr" or not x.dtype.is_integer or x.dtype.width < 8:
        return None
    bits, shift = shifted.args
    while bits.op == "bitcast" or (bits.op == "cast" and bits.args[0].dtype.is_integer and _widens(bits)):
        bits = bits.args[0]
    if bits.op != "gather" or (found := division(bits.args[1])) is None:
        return None
    formula, ratio = found
    expected = scalar.cast(arrays.fill(x.shape, formula) % ratio, shifted.dtype) * x.dtype.bits
    is_split = shift is expected and bits.dtype.width == ratio * x.dtype.bits
    return (bits.args[0], bits.attr, formula) if is_split else None


def _widens(cast: Expr) -> bool:
    return cast.dtype.is_integer and cast.dtype.width >= cast.args[0].dtype.width


def undivided(formula: Expr) -> Expr:
    """A position as if nothing were repeated, for asking along which axis it runs through memory."""
    quotients = {part: part.args[0] for part in nodes([formula]) if part.op == "floordiv" and moving(part)}
    if formula.op != "poly":
        return quotients.get(formula, formula)
    return arrays.rebuild(formula, tuple(quotients.get(arg, arg) for arg in formula.args), ())
