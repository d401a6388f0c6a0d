"""Views of an array's bits as elements of another type, low bits first along the last axis.

A "retyped" node lasts only while a function is traced, so that it can be sliced and written like any other view.
`resolve_retyping` then turns each read of one into shifts and masks, and each store into stores to its source. So no
target sees memory under two types, and none can make a misaligned access.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.expr import AXES, ONE, ZERO, Expr, Shape, Var, const, node, nodes
from tegula.ir.repeats import divided_view, moving, separated
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, Let, Stmt, Store, Update, evaluated, walk
from tegula.types.dtypes import DType, bool_, integer, u32, u64
from tegula.types.errors import CompileError


def retyped(x: Expr, dtype: DType, shape: Shape) -> Expr:
    """`x` as `dtype`. In `shape`, the last axis has been rescaled."""
    x = x.args[0] if x.op == "retyped" else x
    return x if x.dtype is dtype and x.shape == shape else node("retyped", (x,), dtype, shape)


def merged(x: Expr, axes: Sequence[int], decide: Callable[[Expr], bool | None]) -> Expr | None:
    """`arrays.merged`, for a view of a retyped array. That array's source has to run on through all its axes."""
    root, indices = arrays.unview(x)
    source, offset = root.args[0], arrays.linear(indices, root.shape)
    steps = [polynomial.coefficient(offset, AXES[k]) or ZERO for k in axes]
    if not all(decide(scalar.eq(outer, inner * x.shape[k])) for outer, inner, k in zip(steps, steps[1:], axes[1:])):
        return None
    if (line := arrays.in_line(source, decide)) is None:
        return None
    return arrays.view(retyped(line, x.dtype, (scalar.product(root.shape),)), x.shape, [offset])


def resolve_retyping(function: Function) -> Function:
    """The same function over the primitives alone."""
    exprs = [expr for stmt in walk(function.body.body) for expr in evaluated(stmt)]
    return _Resolver(function).run() if any(part.op == "retyped" for part in nodes(exprs)) else function


def _unsigned(dtype: DType) -> DType:
    return integer(dtype.bits, signed=False)


def _bits(x: Expr, word: DType) -> Expr:
    """The bits of `x`, at the low end of a word."""
    bits = scalar.cast(x if x.dtype is bool_ else scalar.bitcast(x, _unsigned(x.dtype)), word)
    return bits & 15 if x.dtype.width == 4 else bits


def _from_bits(word: Expr, dtype: DType) -> Expr:
    """The element at the low end of a word."""
    bits = scalar.cast(word & 15 if dtype.width == 4 else word, _unsigned(dtype))
    return scalar.ne(bits, 0) if dtype is bool_ else scalar.bitcast(bits, dtype)


def _word(dtype: DType) -> DType:
    """The type in which parts of an element are shifted."""
    return u64 if dtype.bits == 64 else u32


def _same_width(x: Expr, dtype: DType) -> Expr:
    if x.dtype is dtype:
        return x
    fills_a_byte = bool_ not in (x.dtype, dtype) and dtype.width >= 8
    return scalar.bitcast(x, dtype) if fills_a_byte else _from_bits(_bits(x, u32), dtype)


def _joined(parts: Iterable[Expr], dtype: DType) -> Expr:
    """The elements of `dtype` that these make up, low part first."""
    first, *others = parts
    word = _bits(first, _word(dtype))
    for number, part in enumerate(others, 1):
        word |= _bits(part, word.dtype) << number * part.dtype.width
    return _from_bits(word, dtype)


def _read(x: Expr, dtype: DType, shape: Shape, indices: Shape) -> Expr:
    """A view of `x` as `dtype`."""
    if dtype.width == x.dtype.width:
        return _same_width(arrays.view(x, shape, indices), dtype)
    *lead, last = indices
    if (ratio := dtype.width // x.dtype.width) > 1:
        return _joined((arrays.view(x, shape, [*lead, last * ratio + part]) for part in range(ratio)), dtype)
    ratio, word = x.dtype.width // dtype.width, _word(x.dtype)
    rest = separated(last, ratio)[1]
    part = scalar.cast((arrays.fill(shape, rest) if moving(rest) else rest) % ratio, word)
    return _from_bits(_bits(divided_view(x, shape, indices, len(lead), ratio), word) >> part * dtype.width, dtype)


def _stretched(x: Expr, axis: int, size: Expr, position: Expr) -> Expr:
    """`x`, with a new size and a formula for the position along one axis."""
    return arrays.view(x, arrays.replaced(x.shape, axis, size), arrays.replaced(AXES[: len(x.shape)], axis, position))


class _Resolver(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._resolved: dict[Expr, Expr] = {}

    def expr(self, expr: Expr) -> Expr:
        if expr not in self._resolved:
            source, indices = arrays.unview(expr)
            if source.op == "retyped":
                made = self.expr(_read(source.args[0], expr.dtype, expr.shape, indices))
            else:
                args = tuple(map(self.expr, expr.args))
                made = expr if args == expr.args else arrays.rebuild(expr, args, expr.shape)
            self._resolved[expr] = made
        return self._resolved[expr]

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Store | Update) and arrays.unview(stmt.target)[0].op == "retyped":
            if isinstance(stmt, Store):
                self._store(stmt.target, self.hold(self.expr(stmt.value)))
            else:
                self._update(stmt)
        elif isinstance(stmt, Let) and stmt.composite and self._is_untouched(*stmt.uses, *stmt.composite[1]):
            self.emit(self.rewritten(stmt).replace(composite=stmt.composite))
        else:
            super().statement(stmt)

    def _is_untouched(self, *exprs: Expr) -> bool:
        return all(self.expr(x) is x for x in exprs)

    def _update(self, stmt: Update) -> None:
        source, indices = arrays.unview(stmt.target)
        x, dtype = source.args[0], source.dtype
        wraps_alike = stmt.kind == "add" and x.dtype.is_integer and dtype.is_integer
        if x.dtype.width != dtype.width or (stmt.kind and not wraps_alike):
            message = f"an atomic or a scatter cannot write {dtype} elements into memory that holds {x.dtype}"
            raise CompileError(message, f"make the tensor {dtype}, and reinterpret it afterwards", stmt.location)
        target = arrays.view(x, stmt.target.shape, indices)
        old = stmt.old and Var("old", x.dtype)
        self.statement(stmt.replace(target=target, value=_same_width(stmt.value, x.dtype), old=old))
        if stmt.old and old:
            self.emit(Let(stmt.old, _same_width(old, dtype)))

    def _store(self, target: Expr, value: Expr) -> None:
        source, indices = arrays.unview(target)
        if any(size.hi <= 0 for size in target.shape):
            return
        if source.op != "retyped":
            self.emit(Store(target, self.hold(self.expr(value))))
            return
        x = source.args[0]
        if x.dtype.width == target.dtype.width:
            self._store(arrays.view(x, target.shape, indices), _same_width(value, x.dtype))
        elif x.dtype.width < target.dtype.width:
            self._store_split(x, indices, value)
        else:
            self._store_packed(target, value)

    def _store_split(self, x: Expr, indices: Shape, value: Expr) -> None:
        """Each element of `value` covers several of `x`."""
        *lead, last = indices
        ratio, shape = value.dtype.width // x.dtype.width, value.shape
        if shape and polynomial.coefficient(last, own := AXES[len(shape) - 1]) is ONE:
            shape = (*shape[:-1], shape[-1] * ratio)
            self._store(arrays.view(x, shape, [*lead, (last - own) * ratio + own]), retyped(value, x.dtype, shape))
            return
        for part in range(ratio):
            piece = _from_bits(_bits(value, _word(value.dtype)) >> part * x.dtype.width, x.dtype)
            self._store(arrays.view(x, shape, [*lead, last * ratio + part]), piece)

    def _store_packed(self, target: Expr, value: Expr) -> None:
        """Writes whole elements of the source where the target covers them, and parts of elements at its ends."""
        source, (*lead, last) = arrays.unview(target)
        x = source.args[0]
        ratio = x.dtype.width // target.dtype.width
        whole, rest = separated(last, ratio)
        numbers = moving(rest)
        if len(numbers) != 1 or polynomial.coefficient(last, own := AXES[numbers[0]]) is not ONE:
            self._store_parts(target, value)
            return
        (axis,), first = numbers, rest - own
        size = target.shape[axis]
        head = scalar.minimum(-first % ratio, size)
        count = scalar.maximum(size - head, 0) // ratio
        place = [*lead, whole + scalar.cdiv(first, ratio) + own]
        parts = (_stretched(value, axis, count, head + own * ratio + part) for part in range(ratio))
        self._store(arrays.view(x, arrays.replaced(target.shape, axis, count), place), _joined(parts, x.dtype))
        for start, length in (ZERO, head), (head + count * ratio, scalar.maximum(size - head, 0) % ratio):
            for offset in range(min(length.hi, ratio - 1)):
                exists = scalar.clamp(length - offset, 0, 1)
                self._store_parts(*(_stretched(each, axis, exists, start + offset) for each in (target, value)))

    def _store_parts(self, target: Expr, value: Expr) -> None:
        """Changes part of each element of the source. It takes one store for each place within them."""
        source, indices = arrays.unview(target)
        x, width = source.args[0], target.dtype.width
        ratio, word = x.dtype.width // width, _word(x.dtype)
        whole, rest = separated(indices[-1], ratio)
        for axis in moving(rest)[:1]:
            for offset in range(min(ratio, target.shape[axis].hi)):
                count, position = scalar.cdiv(target.shape[axis] - offset, ratio), AXES[axis] * ratio + offset
                self._store_parts(*(_stretched(each, axis, count, position) for each in (target, value)))
            return
        old = arrays.view(x, target.shape, [*indices[:-1], whole + rest // ratio])
        shift = scalar.cast(rest % ratio, word) * width
        kept = _bits(old, word) & ~(const((1 << width) - 1, word) << shift)
        self._store(old, _from_bits(kept | _bits(value, word) << shift, x.dtype))
