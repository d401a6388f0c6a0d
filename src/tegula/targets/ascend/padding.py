"""Takes the zeros of `pad=0` out of a loop that accumulates products, so that `raise_products` can make it one product.

    for k in ...: acc = acc + pad(a[k]) @ pad(b[k])    becomes    acc = acc + pad(sum of a[k] @ b[k])

Otherwise the padding would be vector work, and each iteration would need kernels of its own. The result's own
padding must be unused, since a zero times an infinity would have put NaN there.
"""

from __future__ import annotations

from tegula.ir import arrays
from tegula.ir.expr import FALSE, TRUE, Buffer, Expr, Shape, const
from tegula.ir.polynomial import proves_le
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, Let, Loop, Region, Stmt, defined, walk, written
from tegula.passes.zero_padding import UsedCorners, unpadded

_DEEPEST = 40


def unpad_products(function: Function) -> Function:
    return _Unpadder(function).run()


def _is_zero(x: Expr) -> bool:
    return x.op == "fill" and x.args[0].value == 0


def _unpadded(x: Expr) -> Expr:
    inner, condition = unpadded(x)
    return inner if condition is TRUE else x


def _padded(x: Expr, shape: Shape) -> Expr:
    for axis, size in enumerate(shape):
        zeros = arrays.fill(arrays.replaced(x.shape, axis, size - x.shape[axis]), const(0, x.dtype))
        x = arrays.concat([x, zeros], axis, size)
    return x


class _Unpadder(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        lets = (stmt for stmt in walk(function.body.body) if isinstance(stmt, Let))
        self._used = UsedCorners(function)
        self._zeros = {let.var for let in lets if let.value and _is_zero(let.value)} - written(function.body.body)

    def statement(self, stmt: Stmt) -> None:
        loop = self.rewritten(stmt)
        is_plain = isinstance(stmt, Loop) and loop.stop is FALSE and loop.count.lo > 0
        if not is_plain or not all(isinstance(inner, Let) and inner.value for inner in loop.body.body):
            self.emit(loop)
            return
        values: dict[Expr, Expr] = {}
        for inner in (inner for inner in loop.body.body if isinstance(inner.var, Buffer)):
            value = arrays.substitute(inner.value, values)
            values |= {inner.var: value} if value.depth <= _DEEPEST else {}
        sums = []
        for old, param, init, step in zip(stmt.defines, loop.params, loop.inits, loop.nexts):
            dot = values.get(step, param)
            if (
                dot.op != "dot"
                or dot.args[2] is not param
                or not init
                or len(dot.shape) != 2
                or init.shape != dot.shape
            ):
                continue
            a, b = map(_unpadded, dot.args[:2])
            shape = a.shape[0], b.shape[1]
            if (
                (a, b) != dot.args[:2]
                and all(map(proves_le, map(self.expr, self._used.of(old, stmt)), shape))
                and a.shape[1] is b.shape[0]
                and defined([loop]).isdisjoint(shape[0].free | shape[1].free)
            ):
                so_far, total = (Buffer("c", dot.dtype, shape) for _ in range(2))
                loop.body = Region(loop.body.body, (arrays.dot(a, b, so_far), *loop.body.yields))
                loop.params, loop.results = (so_far, *loop.params), (total, *loop.results)
                loop.inits = arrays.fill(shape, const(0, dot.dtype)), *loop.inits
                sums.append((old, init, _padded(total, dot.shape)))
        self.emit(loop)
        for old, init, added in sums:
            self.mapping[old] = self.hold(added if init in self._zeros else init + added)
