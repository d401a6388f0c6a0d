"""Writing by arrays of indices. Indices do not wrap: one outside its axis is an error, and nothing is written."""

from __future__ import annotations

from tegula.catalog.broadcast import spread
from tegula.catalog.gathering import other_axes
from tegula.catalog.indexing import writable, write_rows, written_along
from tegula.catalog.values import Array, Value, array, axis_number, describe, operator
from tegula.types.dtypes import bool_
from tegula.types.errors import DTypeError, ShapeError

__all__ = ["mscatter", "scatter", "scatter_update"]


@operator
def scatter(x: Value, index: Value, src: Value, axis: Value = -1) -> Array:
    """A copy of `x` after `np.put_along_axis(copy, index, src, axis)`. The last element for a place wins.

    The other axes of `x` and `index` broadcast, as in `gather`, and `src` may be a number.
    """
    number = axis_number(array(x), axis)
    if array(index, "the index").rank != x.rank:
        raise ShapeError(f"the index must have as many axes as {describe(x)}", "use tg.scatter_update for whole rows")
    axes = other_axes(x, index, number)
    axes.insert(number, x.axes[number])
    return written_along(Array(spread(x, axes), x.dtype, tuple(axes), x.is_tile), index, src, number)


@operator
def scatter_update(x: Value, rows: Value, src: Value, atomic: Value = None) -> None:
    """`x[rows] = src`, in a tensor. Of several rows for one place, the last in row-major order wins.

    With `atomic` "add", "max" or "min", each row is instead combined with what is there, as by `np.add.at`, and other
    blocks may do the same meanwhile.
    """
    write_rows(writable(x), array(rows, "the rows"), src, atomic)


@operator
def mscatter(src: Value, index: Value, tensor: Value, mask: Value = None, atomic: Value = None) -> None:
    """`scatter_update(tensor, index, src, atomic)` where `mask` holds, in the argument order of `store`.

    The mask has the shape of `index`. An index that it leaves out may be anything.
    """
    if mask is not None and array(mask, "the mask").dtype is not bool_:
        raise DTypeError(f"the mask must be bool, not {describe(mask)}", "compare it first: mask != 0")
    write_rows(writable(tensor), array(index, "the index"), src, atomic, mask)
