"""Writes a random program and its arguments from a seed.

Expressions are built from the top down, for a wanted shape and dtype, so they are always valid. A statement is kept if
the NumPy model runs it exactly.
"""

import contextlib
import itertools
import math
import random
from typing import NamedTuple

import numpy as np
import numpy_model
from layouts import LAYOUTS

DTYPES = ["f32"] * 6 + ["bf16", "bf16", "i32", "i32", "f16", "f64", "i64", "i16", "i8", "u8"]
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 100, 130, 257, 600]
CAPACITIES = [1, 2, 3, 4, 6, 8, 16, 16, 17, 24, 32, 32, 48, 64, 64, 100, 128]
MOST_ELEMENTS = 100_000


class Input(NamedTuple):
    name: str
    values: np.ndarray
    dtype: str
    layout: str
    mutable: bool


class Program(NamedTuple):
    tensors: list[Input]
    scalars: dict[str, int]
    lines: list[str]
    results: list[str]

    @property
    def source(self):
        names = [x.name + ": tg.Mut[tg.Tensor]" * x.mutable for x in self.tensors] + list(self.scalars)
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        return f"def program({', '.join(names)}):\n" + "".join(f"    {line}\n" for line in body)

    def expected(self):
        """The results, and then the mutable arguments, as the NumPy model leaves them."""
        scope = {"tg": numpy_model}
        exec(self.source, scope)
        arrays = [numpy_model.Array(x.values.astype(np.float64), x.dtype) for x in self.tensors]
        results = scope["program"](*arrays, *self.scalars.values())
        return results + [array for array, x in zip(arrays, self.tensors) if x.mutable]


class Variable(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str  # "input", "value", "carried" or "writable"
    root: str  # whose memory it is


class Window(NamedTuple):
    """An axis of a tile: `capacity` elements from `offset` on, of a tensor's axis of `size`."""

    size: int
    offset: str
    capacity: int


UNIT = Window(1, "0", 1)


def put(items, axis, item):
    return (*items[:axis], item, *items[axis + 1 :])


def inserted(items, axis, item):
    return (*items[:axis], item, *items[axis:])


def listed(items):
    return f"[{', '.join(map(str, items))}]"


def along(axis, key):
    return listed([":"] * axis + [key])


class Tensors:
    """Expressions on scalars and tensors."""

    def __init__(self, seed):
        self.random, self.data = random.Random(seed), np.random.default_rng(seed)
        self.choice, self.integer = self.random.choice, self.random.randint
        self.program = Program([], {}, [], [])
        self.variables, self.counters = [], []
        self.hidden = None  # the memory that the open task writes
        self.indent, self.names = 0, 0

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def size(self, others=()):
        return self.choice([n for n in SIZES if n * math.prod(max(k, 1) for k in others) <= MOST_ELEMENTS] or [1])

    def shape(self, rank):
        shape = ()
        for _ in range(rank):
            shape = inserted(shape, self.integer(0, len(shape)), self.size(shape))
        return shape

    def number(self, n):
        """`n` as a constant, a run-time scalar or the size of an argument."""
        sizes = [f"{x.name}.shape[{k}]" for x in self.program.tensors for k, m in enumerate(x.values.shape) if m == n]
        if sizes and self.chance(0.6):
            return self.choice(sizes)
        if self.chance(0.75):
            return str(n)
        self.program.scalars[name := self.name("n")] = n
        return name

    def below(self, n):
        """Any number from 0 up to `n`."""
        if self.counters and self.chance(0.6):
            return f"({self.choice(self.counters)} + {self.integer(0, 3)}) % {n}"
        return self.number(self.integer(0, n - 1))

    def argument(self, shape, dtype, mutable=False, span=None):
        low, high = span or (0 if dtype == "u8" else -3, 4)
        layout = self.choice(LAYOUTS) if self.chance(0.4) else "dense"
        values = self.data.integers(low, high, shape)
        self.program.tensors.append(Input(name := self.name("x"), values, dtype, layout, mutable))
        self.variables.append(Variable(name, shape, dtype, "writable" if mutable else "input", name))
        return name

    def cut(self, size, length):
        """A slice that takes `length` elements from an axis of `size`."""
        if size == length:
            return self.choice([":", ":", ":", "::-1", f":{self.number(size + 2)}"])
        step = self.choice([step for step in (1, 1, 1, 1, 2, 3) if (length - 1) * step < size])
        span = max((length - 1) * step + 1, 0)
        if step == 1 and self.chance(0.4):
            start = self.below(size - span + 1)
            return f"{start} : {start} + {self.number(length)}"
        start = self.integer(0, size - span)
        if length and self.chance(0.2):
            return f"{self.number(start + span - 1)}:{self.number(start - 1) if start else ''}:{-step}"
        stop = "" if start + span == size else self.choice([self.number(start + span), start + span - size])
        return f"{self.choice([self.number(start), start - size]) if start < size else start}:{stop}:{step}"

    def part(self, name, whole, shape):
        """A view of `shape` in a tensor of shape `whole`, or `None` if there is no room."""
        order = list(range(len(whole)))
        if self.chance(0.3):
            self.random.shuffle(order)
            name = f"tg.permute({name}, {order})" if order != sorted(order) else name
        if len(shape) > len(whole):
            return None
        kept = dict(zip(sorted(self.random.sample(range(len(whole)), len(shape))), shape))
        sizes = [whole[k] for k in order]
        if any(size < kept.get(k, 1) for k, size in enumerate(sizes)):
            return None
        keys = [self.cut(size, kept[k]) if k in kept else self.below(size) for k, size in enumerate(sizes)]
        return name if set(keys) == {":"} else name + listed(keys)

    def view(self, shape, dtype):
        """Memory that exists already."""
        usable = [x for x in self.variables if x.dtype == dtype and x.root != self.hidden]
        for x in sorted(usable, key=lambda x: self.random.random() + (x.role == "input")):
            if self.chance(0.8) and (text := self.part(x.name, x.shape, shape)):
                return text
        whole = shape if self.chance(0.7) else tuple(n + self.choice([0, 1, 5, n]) for n in shape)
        name = self.argument(whole, dtype)
        return name if whole == shape else name + listed(map(self.cut, whole, shape))

    def tensor(self, shape, dtype, depth):
        if depth <= 0 or math.prod(shape) > MOST_ELEMENTS:
            return self.view(shape, dtype)
        makers = [self.arithmetic] * 3 + [self.reduction, self.product] * 2 + [self.rearranged] * 2
        makers += [self.joined, self.gathered, self.converted] + [self.created] * (self.hidden is None)
        return self.choice(makers)(shape, dtype, depth - 1)

    def elementwise(self, whole, broadcast, dtype):
        """One operation on operands that the two functions make."""
        forms = ["({0} + {1})", "({1} + {0})", "({0} * {1})", "tg.maximum({0}, {1})", "tg.minimum({1}, {0})"]
        forms += ["({0} - {1})", "(-{0})"] * (dtype != "u8")
        forms += ["abs({0})", "({0} % 3)", "({0} // 2)", "({0} * 2)", "({0} + {3})", "tg.where({0} < 1, {1}, {2})"]
        form = self.choice(forms)
        makers = whole, broadcast, broadcast, lambda: self.below(3)
        return form.format(*(make() if f"{{{k}}}" in form else "" for k, make in enumerate(makers)))

    def broadcastable(self, shape):
        return tuple(1 if self.chance(0.25) else n for n in shape)[self.chance(0.2) * (len(shape) > 1) :]

    def arithmetic(self, shape, dtype, depth):
        return self.elementwise(
            lambda: self.tensor(shape, dtype, depth),
            lambda: self.tensor(self.broadcastable(shape), dtype, depth - self.chance(0.5)),
            dtype,
        )

    def converted(self, shape, dtype, depth):
        return f"tg.cast({self.tensor(shape, self.choice(DTYPES), depth)}, tg.{dtype})"

    def created(self, shape, dtype, depth):
        if len(shape) == 1:
            return f"tg.cast(tg.arange({self.number(shape[0])}, tg.i32) % 5, tg.{dtype})"
        sizes = listed(map(self.number, shape))
        if len(shape) == 2 and self.chance(0.7):
            return f"tg.where(tg.tri({sizes}, diagonal={self.below(5)} - 2), {self.tensor(shape, dtype, depth)}, 1)"
        return f"tg.full({sizes}, {self.below(3)}, tg.{dtype})"

    def rearranged(self, shape, dtype, depth):
        kind, axis = self.choice(["slice", "permute", "split", "merge"]), self.integer(0, len(shape) - 1)
        if kind == "slice":
            size = shape[axis] + self.choice([0, 1, 3, shape[axis]])
            return self.tensor(put(shape, axis, size), dtype, depth) + along(axis, self.cut(size, shape[axis]))
        if kind == "permute":
            other = self.integer(0, len(shape) - 1)
            swapped = put(put(shape, axis, shape[other]), other, shape[axis])
            return f"tg.transpose({self.tensor(swapped, dtype, depth)}, {axis}, {other})"
        if kind == "split":
            source = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
        else:
            factor = self.choice([k for k in range(1, 17) if shape[axis] % k == 0])
            source = inserted(put(shape, axis, factor), axis + self.chance(0.5), shape[axis] // factor)
        sizes = tuple(map(self.number, shape))
        sizes = put(sizes, axis, -1) if 0 not in shape and self.chance(0.3) else sizes
        return f"tg.reshape({self.tensor(source, dtype, depth)}, {listed(sizes)})"

    def joined(self, shape, dtype, depth):
        axis = self.integer(0, len(shape) - 1)
        cuts = [0, *sorted(self.integer(0, shape[axis]) for _ in range(self.integer(1, 2))), shape[axis]]
        parts = [self.tensor(put(shape, axis, b - a), dtype, depth - 1) for a, b in itertools.pairwise(cuts)]
        return f"tg.concat({listed(parts)}, {axis})"

    def gathered(self, shape, dtype, depth):
        axis, kind = self.integer(0, len(shape) - 1), self.choice(["rows", "plain", "padded"])
        axis = 0 if kind == "rows" else axis
        size = max(self.size(put(shape, axis, 1)), int(kind != "padded"))
        source, integers = self.tensor(put(shape, axis, size), dtype, depth), self.choice(["i32", "i64"])
        if kind == "rows":
            return f"tg.gather_row({source}, {self.argument(shape[:1], integers, span=(0, size))})"
        if kind == "plain":
            return f"tg.gather({source}, {self.argument(shape, integers, span=(0, size))}, {axis})"
        return f"tg.gather({source}, {self.argument(shape, integers, span=(-2, size + 2))}, {axis}, pad=1)"

    def reduced(self, axes, new_axis, is_unit, operand, dtype):
        """A reduction that leaves `axes`, which are sizes or windows."""
        kind = self.choice(["sum", "sum", "sum", "amax", "amin", "argmax"])
        units = [k for k, axis in enumerate(axes) if is_unit(axis)]
        if keep := bool(units) and self.chance(0.8):
            gone = (self.choice(units),)
            axes = put(axes, gone[0], new_axis(axes))
        else:
            gone = ()
            for _ in range(1 + (kind != "argmax" and len(axes) < 4 and self.chance(0.25))):
                at = self.integer(0, len(axes))
                axes, gone = inserted(axes, at, new_axis(axes)), (*(k + (k >= at) for k in gone), at)
        text = f"tg.{kind}({operand(axes)}, {gone if gone[1:] else gone[0]}, {keep})"
        return text if kind in ("amax", "amin") or (kind, dtype) == ("sum", "f32") else f"tg.cast({text}, tg.{dtype})"

    def reduction(self, shape, dtype, depth):
        if len(shape) > 4:
            return self.view(shape, dtype)
        return self.reduced(shape, self.size, lambda n: n == 1, lambda axes: self.tensor(axes, dtype, depth), dtype)

    def factors(self, left, right, operand):
        """The arguments of a product, each of which may be stored transposed."""
        texts, flags = [], []
        for axes, flag in (left, "a_trans"), (right, "b_trans"):
            turned = len(axes) > 1 and self.chance(0.35)
            texts.append(operand((*axes[:-2], axes[-1], axes[-2]) if turned else axes))
            flags += [f"{flag}=True"] * turned
        return ", ".join(texts + flags)

    def product(self, shape, dtype, depth):
        inner = min(self.size(shape[:-1]), self.size(put(shape, max(len(shape) - 2, 0), 1)))
        if len(shape) == 1:
            left, right = self.choice([((*shape, inner), (inner,)), ((inner,), (inner, *shape))])
        else:
            batches = [shape[:-2], self.broadcastable(shape[:-2])[self.chance(0.3) :]]
            self.random.shuffle(batches)
            left, right = (*batches[0], shape[-2], inner), (*batches[1], inner, shape[-1])
        kind = self.choice([dtype, self.choice(DTYPES), "bf16", "i8"])
        text = f"tg.matmul({self.factors(left, right, lambda axes: self.tensor(axes, kind, depth - 1))})"
        return text if numpy_model.ACCUMULATORS.get(kind, kind) == dtype else f"tg.cast({text}, tg.{dtype})"

    def emit(self, line):
        self.program.lines.append("    " * self.indent + line)

    @contextlib.contextmanager
    def nested(self, header, *counters):
        """A body. What it names is forgotten afterwards."""
        self.emit(header)
        known, before = set(self.variables), self.counters
        self.indent, self.counters = self.indent + 1, [*before, *counters]
        yield
        self.indent, self.counters = self.indent - 1, before
        arguments = {x.name for x in self.program.tensors}
        self.variables = [x for x in self.variables if x in known or x.name in arguments]


class Tiles(Tensors):
    """Expressions on tiles."""

    def window(self, others=(), offset=None):
        room = 20_000 // math.prod(axis.capacity for axis in others)
        size = self.size([axis.size for axis in others])
        return Window(size, offset or self.below(3), self.choice([n for n in CAPACITIES if n <= room] or [1]))

    def loaded(self, axes, dtype, pad=""):
        sizes, offsets, capacities = zip(*axes)
        if self.chance(0.15):
            sizes, offsets = (3, *sizes), (self.below(3), *offsets)
        source = self.tensor(sizes, dtype, self.chance(0.03))
        return f"tg.load({source}, {listed(offsets)}, {listed(capacities)}{pad})"

    def tile(self, axes, dtype, depth):
        if depth <= 0 or len(axes) > 3:
            return self.loaded(axes, dtype)
        makers = [self.tile_arithmetic] * 3 + [self.tile_reduction, self.tile_rearranged] * 2
        return self.choice([*makers, self.tile_product, self.tile_padded, self.tile_carried])(axes, dtype, depth - 1)

    def tile_arithmetic(self, axes, dtype, depth):
        if self.chance(0.15):
            return f"tg.cast({self.tile(axes, self.choice(DTYPES), depth)}, tg.{dtype})"
        return self.elementwise(
            lambda: self.tile(axes, dtype, depth),
            lambda: self.tile(tuple(UNIT if self.chance(0.3) else axis for axis in axes), dtype, depth),
            dtype,
        )

    def tile_reduction(self, axes, dtype, depth):
        return self.reduced(axes, self.window, UNIT.__eq__, lambda wider: self.tile(wider, dtype, depth), dtype)

    def tile_rearranged(self, axes, dtype, depth):
        kind, k = self.choice(["transpose", "reverse", "step", "shift", "rotate"]), self.integer(0, len(axes) - 1)
        size, offset, capacity = axes[k]
        if kind == "transpose":
            return f"tg.transpose({self.tile(put(put(axes, k, axes[0]), 0, axes[k]), dtype, depth)}, 0, {k})"
        if kind == "reverse":
            return self.tile(axes, dtype, depth) + along(k, "::-1")
        if kind == "step":
            wider = Window(2 * size, f"2 * ({offset})", 2 * capacity)
            return self.tile(put(axes, k, wider), dtype, depth) + along(k, self.choice(["::2", "1::2"]))
        if kind == "shift":
            wider = Window(size + 1, offset, capacity + 1)
            return self.tile(put(axes, k, wider), dtype, depth) + along(k, self.choice(["1:", ":-1"]))
        text, cut = self.tile(axes, dtype, depth), self.integer(0, capacity)
        self.emit(f"{(name := self.name('t'))} = {text}")
        return f"tg.concat([{name}{along(k, f'{cut}:')}, {name}{along(k, f':{cut}')}], {k})"

    def tile_padded(self, axes, dtype, depth):
        """A padded tile is valid throughout, so it can be reshaped. A tile subscript cuts it to the wanted shape."""
        shifted = [Window(size, f"{offset} - {self.integer(0, 2)}", capacity) for size, offset, capacity in axes]
        text = self.loaded(shifted, dtype, f", pad={self.integer(0, 2)}")
        capacities = [axis.capacity for axis in axes]
        if self.chance(0.4):
            text = f"tg.reshape(tg.reshape({text}, [-1])[::-1], {capacities})"
        return text + listed(f":max({self.number(size)} - ({offset}), 0)" for size, offset, _ in axes)

    def tile_factors(self, axes, inner, dtype, depth):
        left, right = (*axes[:-1], inner), (*axes[:-2], inner, axes[-1])
        return self.factors(left, right, lambda own: self.tile(own, dtype, depth))

    def tile_product(self, axes, dtype, depth):
        if len(axes) < 2:
            return self.loaded(axes, dtype)
        factors = self.tile_factors(axes, self.window(axes[:-1]), self.choice([dtype, "bf16", "i8"]), depth - 1)
        return f"tg.cast(tg.matmul({factors}), tg.{dtype})"

    def tile_carried(self, axes, dtype, depth):
        name, k = self.name("t"), self.name("k")
        if self.chance(0.4):
            inner = self.window(axes, "0")
            self.emit(f"{name} = {self.loaded((*axes, inner), dtype)}")
            with self.nested(f"for {k} in range({inner.capacity}, {self.number(inner.size)}, {inner.capacity}):", k):
                self.emit(f"{name} = tg.part_add({name}, {self.loaded((*axes, inner._replace(offset=k)), dtype)})")
            return f"tg.cast(tg.sum({name}, -1, False), tg.{dtype})"
        self.emit(f"{name} = {self.loaded(axes, dtype)}")
        with self.nested(self.choice([f"for {k} in range({self.below(4)}):", f"if ({k} := {self.below(3)}) > 0:"]), k):
            update = self.elementwise(lambda: name, lambda: self.tile(axes, dtype, depth), dtype)
            self.emit(f"{name} = {update}")
        return name


class Statements(Tiles):
    def define(self, text, shape, dtype, role, root=None):
        self.emit(f"{(name := self.name('v'))} = {text}")
        self.variables.append(variable := Variable(name, shape, dtype, role, root or name))
        self.program.results.extend([name] * (not self.indent and self.chance(0.7)))
        return variable

    def new_value(self, role="value"):
        shape, dtype = self.shape(self.choice([1, 2, 2, 2, 3])), self.choice(DTYPES)
        if self.variables and self.chance(0.5):
            _, shape, dtype, *_ = self.choice(self.variables)
        text = self.tensor(shape, dtype, self.integer(1, 3))
        return self.define(f"tg.cast({text}, tg.{dtype})", shape, dtype, role)

    def destination(self):
        """A view that can be written."""
        writable = [x for x in self.variables if x.role == "writable" and len(x.shape) < 4]
        if writable and self.chance(0.7):
            x = self.choice(writable)
        elif self.chance(0.5):
            self.argument(self.shape(self.choice([1, 2, 2, 2, 3])), self.choice(DTYPES), mutable=True)
            x = self.variables[-1]
        else:
            x = self.new_value("writable")
        shape = tuple(self.choice([n, max(n - 1, 0), n // 2]) for n in x.shape)[self.chance(0.2) * (len(x.shape) > 1) :]
        text = self.chance(0.6) and self.part(x.name, x.shape, shape)
        return self.define(text, shape, x.dtype, "writable", x.root) if text else x

    def write(self):
        x = self.destination()
        value = self.tensor(self.broadcastable(x.shape), x.dtype, self.integer(0, 2))
        if 0 not in x.shape and self.chance(0.15):
            self.emit(f"{x.name}{listed(map(self.below, x.shape))} = {self.below(4)}")
        else:
            self.emit(f"{x.name}[...] {self.choice(['=', '=', '+='])} {value}")

    def task(self):
        out, axes = self.destination(), ()
        blocks = [self.name("b") for _ in out.shape]
        for size, block in zip(out.shape, blocks):
            capacity = self.choice([n for n in CAPACITIES if size <= 12 * n and n ** len(out.shape) <= 20_000] or [64])
            axes += (Window(size, f"{block} * {capacity}", capacity),)
        counts = ", ".join(f"tg.cdiv({self.number(axis.size)}, {axis.capacity})" for axis in axes)
        _, offsets, capacities = map(listed, zip(*axes))
        self.hidden = out.root
        with self.nested(f"for {', '.join(blocks)} in tg.spmd({counts}):", *blocks):
            if self.chance(0.15):
                self.leave("continue")
            if len(axes) > 1 and self.chance(0.45):
                value = self.accumulated(axes, out.dtype)
            else:
                value = self.tile(axes, out.dtype, self.integer(0, 3))
            self.emit(f"tg.store({value}, {offsets}, {out.name})")
            if self.chance(0.25):
                stored = f"tg.load({out.name}, {offsets}, {capacities})"
                again = self.elementwise(lambda: stored, lambda: self.tile(axes, out.dtype, 1), out.dtype)
                self.emit(f"tg.store({again}, {offsets}, {out.name})")
        self.hidden = None

    def accumulated(self, axes, dtype):
        """The loop of a tiled product."""
        name, k, kind = self.name("acc"), self.name("k"), self.choice([dtype, "f32", "bf16", "i8"])
        inner, wide = self.window(axes[:-1], k), numpy_model.ACCUMULATORS.get(kind, kind)
        self.emit(f"{name} = tg.full({[axis.capacity for axis in axes]}, {self.integer(0, 1)}, tg.{wide})")
        with self.nested(f"for {k} in range(0, {self.number(inner.size)}, {inner.capacity}):", k):
            factors = self.tile_factors(axes, inner, kind, self.chance(0.2))
            self.emit(f"{name} = {self.choice([f'tg.matmul_acc({name}, ', f'{name} + tg.matmul('])}{factors})")
        value = f"tg.cast({name}, tg.{dtype})"
        return f"({value} + {self.tile(axes, dtype, 1)})" if self.chance(0.3) else value

    def element(self):
        filled = [x for x in self.variables if 0 not in x.shape and x.root != self.hidden]
        if filled and self.chance(0.6):
            x = self.choice(filled)
            return f"int({x.name}{listed(map(self.below, x.shape))})"
        return self.below(5)

    def leave(self, keyword):
        with self.nested(f"if {self.element()} % 3 == 0:"):
            self.emit(keyword)

    def body(self, carried, total, in_loop):
        for _ in range(self.integer(1, 3)):
            kind = self.choice(["tensor", "scalar", "any", "any", "leave" if in_loop else "any"])
            if kind == "tensor":
                other = self.elementwise(
                    lambda: carried.name, lambda: self.tensor(carried.shape, carried.dtype, 1), carried.dtype
                )
                self.emit(f"{carried.name} = tg.reshape({other}, {carried.name}.shape)")
            elif kind == "scalar":
                self.emit(f"{total} = ({total} * 2 + {self.element()}) % 11")
            elif kind == "leave":
                self.leave(self.choice(["break", "continue"]))
            else:
                self.statement()

    def control(self):
        carried, total, i = self.new_value("carried"), self.name("s"), self.name("i")
        self.emit(f"{total} = {self.below(4)}")
        kind = self.choice(["for", "for", "while", "if"])
        if kind == "if":
            for header in [f"if {self.element()} > 0:", "else:"][: self.integer(1, 2)]:
                with self.nested(header, total):
                    self.body(carried, total, False)
        elif kind == "for":
            bounds = self.choice([self.below(5), f"1, {self.below(8)}, 2", f"{self.below(4)}, -1, -1"])
            with self.nested(f"for {i} in range({bounds}):", total, i):
                self.body(carried, total, True)
        else:
            self.emit(f"{i} = 0")
            with self.nested(f"while {i} < {self.below(5)}:", total, i):
                self.emit(f"{i} += 1")
                self.body(carried, total, True)
        self.counters = [*self.counters, total]
        self.program.results.extend([total] * (not self.indent))

    def statement(self):
        self.choice([self.new_value, self.write, self.task] * 2 + [self.control] * (self.indent < 2))()


def generate(seed):
    writer = Statements(seed)
    wanted = writer.integer(1, 5)
    while wanted:
        before = Program(*(part.copy() for part in writer.program)), list(writer.variables), writer.counters
        writer.statement()
        try:
            writer.program.expected()
            wanted -= 1
        except numpy_model.Inexact:
            writer.program, writer.variables, writer.counters = before
    last = [x.name for x in writer.variables if x.role != "input"][-1:]
    return writer.program._replace(results=list(dict.fromkeys(writer.program.results + last)))
