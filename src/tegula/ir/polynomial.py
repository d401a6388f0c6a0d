"""Integer scalars in a normal form, a sum of products, and what can be proved about their order.

The normal form is right modulo 2**64, as the arithmetic is. Proofs need true values, so they use a polynomial's
terms only where its bounds show that it does not wrap.
"""

from __future__ import annotations

from tegula.ir.expr import Expr, Var, const, node
from tegula.types.dtypes import i64

Terms = dict[tuple[Expr, ...], int]


def terms(expr: Expr) -> Terms:
    """The coefficient of each product of factors; `()` is the constant term."""
    if expr.lo == expr.hi:
        return {(): expr.lo} if expr.lo else {}
    if expr.op != "poly":
        return {(expr,): 1}
    return {tuple([expr.args[at] for at in factors]): scale for factors, scale in expr.attr}


def _order(expr: Expr) -> tuple[object, ...]:
    return expr.order


def total(parts: Terms) -> Expr:
    """The expression with these terms."""
    parts = {factors: wrapped for factors, scale in parts.items() if (wrapped := (scale - i64.low) % 2**64 + i64.low)}
    if len(parts) <= 1:
        factors, scale = next(iter(parts.items()), ((), 0))
        if not factors:
            return const(scale)
        if scale == 1 and len(factors) == 1:
            return factors[0]
    args = tuple(sorted({factor for factors in parts for factor in factors}, key=_order))
    at = {arg: position for position, arg in enumerate(args)}
    attr = tuple(sorted([(tuple([at[factor] for factor in factors]), scale) for factors, scale in parts.items()]))
    return node("poly", args, i64, (), attr, bounds(parts))


def added(a: Terms, b: Terms, sign: int = 1) -> Terms:
    result = dict(a)
    for factors, scale in b.items():
        result[factors] = result.get(factors, 0) + sign * scale
    return result


def multiplied(a: Terms, b: Terms) -> Terms:
    result: Terms = {}
    for left, x in a.items():
        for right, y in b.items():
            factors = tuple(sorted(left + right, key=_order)) if left and right else left + right
            result[factors] = result.get(factors, 0) + x * y
    return result


def bounds(parts: Terms) -> tuple[int, int]:
    """The least and the greatest true sum of these terms, which may lie outside i64."""
    lo = hi = 0
    for factors, scale in parts.items():
        least = most = scale
        for factor in factors:
            corners = (least * factor.lo, least * factor.hi, most * factor.lo, most * factor.hi)
            least, most = min(corners), max(corners)
        lo, hi = lo + least, hi + most
    return lo, hi


def is_exact(expr: Expr) -> bool:
    """Whether the terms add up to the value without wrapping."""
    return expr.op != "poly" or expr.lo > i64.low


def coefficient(expr: Expr, var: Var) -> Expr | None:
    """By how much `expr` grows with each step of `var`, or `None` if it is not linear in `var`."""
    if var not in expr.free:
        return const(0)
    if expr.shape or expr.dtype is not i64:
        return None
    slope: Terms = {}
    for factors, scale in terms(expr).items():
        rest = tuple(factor for factor in factors if var not in factor.free)
        if len(rest) < len(factors):
            if len(rest) != len(factors) - 1 or var not in factors:
                return None
            slope[rest] = scale
    return total(slope)


def proves_le(a: Expr, b: Expr, gap: int = 0, effort: int = 3) -> bool:
    """Whether `a + gap <= b` is certain."""
    if a.hi + gap <= b.lo or (a is b and gap <= 0):
        return True
    if a.lo + gap > b.hi or a.dtype is not i64 or a.shape or b.shape or not effort:
        return False
    related = not a.free.isdisjoint(b.free)
    if related and is_exact(a) and is_exact(b) and bounds(added(terms(b), terms(a), -1))[0] >= gap:
        return True
    effort -= 1
    if isinstance(a, Var):
        if a.below is not None and proves_le(a.below, b, gap - 1, effort):
            return True
    elif a.op in ("min", "max"):
        if (any if a.op == "min" else all)(proves_le(arg, b, gap, effort) for arg in a.args):
            return True
    elif a.op == "floordiv" and a.args[0].lo >= 0 and a.args[1].lo > 0 and proves_le(a.args[0], b, gap, effort):
        return True
    if b.op in ("min", "max"):
        return (any if b.op == "max" else all)(proves_le(a, arg, gap, effort) for arg in b.args)
    return False
