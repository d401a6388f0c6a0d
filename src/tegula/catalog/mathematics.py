"""Functions of floats. Integer arrays give f32, and scalars are computed in f64."""

from __future__ import annotations

from collections.abc import Callable

from tegula.catalog.elementwise import Formula, elementwise
from tegula.catalog.values import Value, operator
from tegula.ir.scalar import apply


def _unary(name: str, meaning: str, formula: Formula | None = None, kinds: str = "f") -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        return elementwise(formula or name, x, kinds=kinds)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return operator(function)


def _rounding(name: str, meaning: str) -> Callable[[Value], Value]:
    return _unary(name, meaning, lambda x: apply(name, x) if x.dtype.is_float else x, "iuf")


exp = _unary("exp", "e to the power `x`.")
exp2 = _unary("exp2", "2 to the power `x`.")
expm1 = _unary("expm1", "`exp(x) - 1`, precise near 0.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log1p = _unary("log1p", "`log(1 + x)`, precise near 0.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.", lambda x: 1.0 / apply("sqrt", x))
recip = _unary("recip", "`1 / x`.", lambda x: 1.0 / x)
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.", lambda x: 1.0 / (apply("exp", -x) + 1.0))
floor = _rounding("floor", "Rounds down, and keeps the dtype.")
ceil = _rounding("ceil", "Rounds up, and keeps the dtype.")
round = _rounding("round", "Rounds to the nearest whole number, ties to even, and keeps the dtype.")
