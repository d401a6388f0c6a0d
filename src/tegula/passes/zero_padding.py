"""Takes the zeros of `pad=0` off a product's operands, where no result that is used can tell.

Zeros at the end of both inner axes add nothing. Zero rows and columns give zeros or NaNs, so they can go only if
nothing uses those results, as when a store cuts them off.
"""

from __future__ import annotations

from tegula.ir import arrays, pointwise, scalar
from tegula.ir.expr import TRUE, Expr, Shape, nodes
from tegula.ir.paddings import padded_memory, padded_part
from tegula.ir.stmt import Function, Let, Stmt, users_of, walk, written


def unpadded(x: Expr) -> tuple[Expr, Expr]:
    """What lies within the zeros around an array, and the condition under which that is its leading corner."""
    if x.op == "cast" and x.shape:
        inner, condition = unpadded(x.args[0])
        return scalar.cast(inner, x.dtype) if x.attr is None else x, condition
    if x.op == "view" and len(x.args[0].shape) > 1 and x is arrays.transpose(x.args[0]):
        inner, condition = unpadded(x.args[0])
        return arrays.transpose(inner), condition
    if x.op != "concat" or padded_memory(x) is None:
        return x, TRUE
    part, start = padded_part(x)
    if any(other.args[0].value != 0 for other in x.args if other is not part):
        return x, TRUE
    inner, condition = unpadded(part)
    return inner, condition & scalar.eq(start, 0)


class UsedCorners:
    def __init__(self, function: Function) -> None:
        stmts = list(walk(function.body.body))
        self._refs = written(stmts) | set(function.body.yields)
        self._time = {stmt: time for time, stmt in enumerate(stmts)}
        self._defined = {var: self._time[stmt] for stmt in stmts for var in stmt.binds + stmt.defines}
        self._users = users_of(stmts)

    def of(self, result: Expr, stmt: Stmt) -> Shape:
        """The leading corner of a statement's result past which nothing is used, in sizes known before it."""
        shapes, waiting, seen = set[Shape](), [result], {result}
        while waiting:
            x = waiting.pop()
            for user in self._users[x]:
                pair = pointwise.assignment(user)
                if x in self._refs or not pair or any(x in part.free for part in nodes([pair[1]]) if not part.shape):
                    return result.shape
                for leaf in (leaf for leaf in arrays.leaves(pair[1]) if x in leaf.free):
                    if leaf is x and isinstance(user, Let) and user.var not in self._refs:
                        waiting += {user.var} - seen
                        seen.add(user.var)
                    elif len(leaf.shape) == len(x.shape) and leaf is arrays.corner(x, leaf.shape):
                        shapes.add(leaf.shape)
                    else:
                        return result.shape
        sizes = (var for shape in shapes for size in shape for var in size.free)
        is_known = all(self._defined.get(var, -1) < self._time[stmt] for var in sizes)
        return shapes.pop() if len(shapes) == 1 and is_known else result.shape
