"""The part of the language that random programs use, in plain NumPy. It shares no code with Tegula.

Every value is a whole number that its dtype holds exactly, so any order of evaluation gives the same result.
A program that leaves that range raises `Inexact`.
"""

import itertools
import operator

import numpy as np

RANGES = {"bool": (0, 1), "u8": (0, 255), "i8": (-128, 127), "i16": (-(2**15), 2**15 - 1)}
RANGES |= {"bf16": (-256, 256), "f16": (-2048, 2048)} | dict.fromkeys(["i32", "i64", "f32", "f64"], (-(2**22), 2**22))
ACCUMULATORS = {"bool": "i32", "u8": "i32", "i8": "i32", "i16": "i32", "f16": "f32", "bf16": "f32"}

u8, i8, i16, i32, i64, f16, bf16, f32, f64 = "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"
Tensor, Mut = None, {None: None}


class Inexact(Exception):
    pass


def _data(x):
    return x.data if isinstance(x, Array) else x


def _apply(function, *operands, dtype=None):
    arrays = [x for x in operands if isinstance(x, Array)]
    made = Array(function(*map(_data, operands)), dtype or arrays[-1].dtype, any(x.is_tile for x in arrays))
    made.stretch = arrays[0].stretch if len(arrays) == 1 else None
    return made


def _method(function, dtype=None):
    return lambda *operands: _apply(function, *operands, dtype=dtype)


class Array:
    """A tensor or a tile's valid region. A tile that stretches holds one element, and its capacity in `stretch`."""

    def __init__(self, data, dtype, is_tile=False, stretch=None):
        self.data, self.dtype, self.is_tile, self.stretch = np.asarray(data, np.float64), dtype, is_tile, stretch
        low, high = RANGES[dtype]
        if self.data.size and not low <= self.data.min() <= self.data.max() <= high:
            raise Inexact

    shape = property(lambda self: self.data.shape)
    __add__, __sub__, __mul__, __neg__ = map(_method, (operator.add, operator.sub, operator.mul, operator.neg))
    __mod__, __floordiv__, __abs__ = map(_method, (operator.mod, operator.floordiv, abs))
    __lt__, __ge__, __eq__ = (_method(order, "bool") for order in (operator.lt, operator.ge, operator.eq))

    def __matmul__(self, other):
        return matmul(self, other)

    def __getitem__(self, key):
        part = self.data[key]
        return Array(part, self.dtype, self.is_tile) if isinstance(part, np.ndarray) else part.item()

    def __setitem__(self, key, value):
        self.data = self.data.copy() if self.is_tile else self.data
        self.data[key] = Array(np.array(_data(value)), self.dtype).data


maximum, minimum, where = map(_method, (np.maximum, np.minimum, np.where))
transpose, permute, reshape = map(_method, (np.swapaxes, np.transpose, np.reshape))
_tasks = []


def cast(x, dtype):
    return _apply(np.copy, x, dtype=dtype)


def cdiv(a, b):
    return -(-a // b)


def spmd(*counts):
    _tasks.append(counts)
    try:
        yield from itertools.product(*map(range, counts)) if counts[1:] else range(*counts)
    finally:
        _tasks.pop()


def full(shape, value, dtype):
    if _tasks:
        return Array(np.full([1] * len(shape), value), dtype, True, shape)
    return Array(np.full(shape, value), dtype)


def arange(n, dtype):
    return Array(np.arange(n), dtype)


def tri(shape, diagonal):
    return Array(np.tri(*shape, diagonal), "bool")


def concat(parts, axis):
    return _apply(lambda *pieces: np.concatenate(pieces, axis), *parts)


def gather(x, index, axis, pad=None):
    size, index = x.shape[axis], index.data.astype(int)
    source = np.insert(x.data, size, pad or 0, axis)
    return Array(np.take_along_axis(source, np.where((index >= 0) & (index < size), index, size), axis), x.dtype)


def gather_row(x, rows):
    return Array(x.data[rows.data.astype(int)], x.dtype)


def sum(x, axis, keepdims):
    _apply(lambda data: np.abs(data).sum(axis), x, dtype=f32)
    dtype = x.dtype if "f" in x.dtype else ACCUMULATORS.get(x.dtype, x.dtype)
    return _apply(lambda data: data.sum(axis, keepdims=keepdims), x, dtype=dtype)


def amax(x, axis, keepdims):
    return _apply(lambda data: data.max(axis, keepdims=keepdims, initial=-np.inf), x)


def amin(x, axis, keepdims):
    return _apply(lambda data: data.min(axis, keepdims=keepdims, initial=np.inf), x)


def argmax(x, axis, keepdims):
    if not x.shape[axis]:
        raise Inexact
    return _apply(lambda data: data.argmax(axis, keepdims=keepdims), x, dtype=i32)


def matmul(a, b, a_trans=False, b_trans=False):
    a, b = (transpose(x, -2, -1) if turned else x for x, turned in ((a, a_trans), (b, b_trans)))
    _apply(lambda x, y: abs(x) @ abs(y), a, b, dtype=f32)
    return _apply(np.matmul, a, b, dtype=ACCUMULATORS.get(a.dtype, a.dtype))


def matmul_acc(acc, a, b, **flags):
    return acc + matmul(a, b, **flags)


def _window(x, offsets, shape):
    lead = len(offsets) - len(shape)
    return x.data[(*offsets[:lead], *(slice(start, start + size) for start, size in zip(offsets[lead:], shape)))]


def load(x, offsets, shape, pad=None):
    if pad is None:
        return Array(_window(x, offsets, shape).copy(), x.dtype, True)
    margin = max(0, *(-offset for offset in offsets))
    lead = len(offsets) - len(shape)
    inner = np.pad(x.data[tuple(offsets[:lead])], margin, constant_values=pad)
    valid = _window(Array(inner, x.dtype), [offset + margin for offset in offsets[lead:]], shape)
    return Array(_extended(valid, shape, pad), x.dtype, True)


def _extended(data, shape, value):
    whole = np.full(shape, float(value))
    whole[tuple(map(slice, data.shape))] = data
    return whole


def part_add(a, b):
    shape = np.maximum(a.shape, b.shape)
    return _apply(lambda x, y: _extended(x, shape, 0) + _extended(y, shape, 0), a, b)


def store(tile, offsets, out):
    data = np.broadcast_to(tile.data, tile.stretch or tile.shape)
    target = _window(out, offsets, data.shape)
    target[...] = Array(data[tuple(map(slice, target.shape))], out.dtype).data
