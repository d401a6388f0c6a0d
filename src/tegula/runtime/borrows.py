"""The rules for arguments that share memory."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tegula.frontend.patterns import TensorPattern
from tegula.runtime.tensors import NDArray
from tegula.types.errors import BorrowError, Location, ResourceError

ALIGNMENT = 256
_WORK = 100_000  # candidates that an exact test may try: the problem is NP-complete

Arrays = Mapping[TensorPattern, NDArray]


def span(array: NDArray) -> tuple[int, int]:
    """The range of addresses in which an array lies."""
    return byte_bounds(array) if array.size else (0, 0)


def _share(a: NDArray, b: NDArray) -> bool | None:
    """Whether two arrays have a byte in common, or `None` if that takes too long to tell."""
    try:
        return bool(np.shares_memory(a, b, max_work=_WORK))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return None


def _overlaps_itself(array: NDArray) -> bool:
    """Two positions that collide differ first along some axis, and still collide when one is moved to its start."""
    while array.ndim and array.size:
        if _share(array[:1], array[1:]) is not False:
            return True
        array = array[0, ...]
    return False


def _neighbours(arrays: Arrays) -> Iterator[tuple[TensorPattern, TensorPattern]]:
    """The pairs whose address ranges meet, a `Mut` one first."""
    spans = sorted(((*span(x), tensor) for tensor, x in arrays.items() if x.size), key=lambda item: item[0])
    open_ranges: dict[bool, list[tuple[int, TensorPattern]]] = {False: [], True: []}
    for low, high, tensor in spans:
        for mutable in {True, not tensor.mutable}:
            open_ranges[mutable] = [(end, other) for end, other in open_ranges[mutable] if end > low]
            yield from ((other, tensor) if mutable else (tensor, other) for _, other in open_ranges[mutable])
        open_ranges[tensor.mutable].append((high, tensor))


def endangered(arrays: Arrays, locate: Callable[[str], Location]) -> set[TensorPattern]:
    """The read-only tensors that a `Mut` one may overwrite. Raises `BorrowError` if the call cannot be made."""
    for tensor, array in arrays.items():
        if tensor.mutable and not array.flags.writeable:
            hint = "pass a writable copy: x.copy() in NumPy, x.resolve_neg() in torch"
            raise BorrowError(f"{tensor.name} is Mut, but the tensor is not writable", hint, locate(tensor.name))
        if tensor.mutable and _overlaps_itself(array):
            message = f"{tensor.name} is Mut, but overlaps itself: shape {array.shape}, strides {array.strides}"
            raise BorrowError(message, "pass a tensor whose elements are distinct", locate(tensor.name))
    found = set()
    for written, other in _neighbours(arrays):
        if other not in found and (shared := _share(arrays[written], arrays[other])) is not False:
            if other.mutable:
                message = f"{written.name} and {other.name} are both Mut, and {'' if shared else 'may '}share elements"
                raise BorrowError(message, "pass tensors that are disjoint", locate(other.name))
            found.add(other)
    return found


def like(array: NDArray, place: int = 0) -> NDArray:
    """An unwritten array with the same strides and alignment, so that the same compiled code serves it.

    Its range starts at the address `place`, or else in new memory.
    """
    low, high = span(array)
    try:
        memory = _bytes_at(place, high - low) if place else np.empty(high - low + ALIGNMENT, np.uint8)
    except MemoryError:
        raise ResourceError(f"there is not enough memory to copy an argument of {high - low} bytes") from None
    offset = array.ctypes.data - low + (low - memory.ctypes.data) % ALIGNMENT if array.size else 0
    return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)


def _bytes_at(address: int, size: int) -> NDArray:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))


def set_aside(array: NDArray, place: int = 0) -> NDArray:
    """A copy that is `like` an array. The gaps are never touched."""
    copy = like(array, place)
    distinct = (*(slice(None if stride else 1) for stride in array.strides), ...)
    copy[distinct] = array[distinct]
    return copy
